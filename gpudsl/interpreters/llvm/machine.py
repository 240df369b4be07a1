"""The processor that code is generated for: this one, or a named architecture."""

import math
import os
import threading
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from gpudsl.base import signals
from gpudsl.base.errors import DeviceUnavailable, InvalidArgument
from gpudsl.base.shutdown import after_exit_handlers
from gpudsl.compiler.hardware import Processor

# Held around every use of LLVM. A target machine serves one compilation at a time, and a forked
# child must not inherit llvmlite's own lock from a thread that it does not have.
LLVM_LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LLVM_LOCK.acquire,
        after_in_parent=LLVM_LOCK.release,
        after_in_child=LLVM_LOCK.release,
    )
# Exit destroys LLVM's global state, so no daemon thread may be inside it from then on.
after_exit_handlers(LLVM_LOCK.acquire)

_X86 = "x86_64-unknown-linux-gnu"
_V3 = "+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe"
_V4 = f"{_V3},+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl"


class Machine(NamedTuple):
    """A target, in LLVM's terms."""

    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        """Whether the instruction set includes `feature`."""
        return f"+{feature}" in self.features.split(",")

    @property
    def is_arm(self) -> bool:
        """Whether this is 64-bit Arm."""
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def least_masked_bytes(self) -> float:
        """The smallest element that one instruction can load or store under a mask."""
        return 1 if self.has("avx512bw") else 4 if self.has("avx") else math.inf

    @property
    def prefetch_level(self) -> int:
        """The cache to prefetch into. On Zen 5, streaming took a tenth less time with L1."""
        return 1 if self.cpu == "znver5" else 2

    @property
    def has_tier0(self) -> bool:
        """Whether LLVM's `-O0` code generator is checked against `-O2` on this architecture."""
        return self.triple.startswith("x86_64")

    @property
    def _platform(self) -> tuple[bool, bool, bool]:
        return self.is_arm, self.triple.startswith("x86_64"), "apple" in self.triple

    def can_run(self, other: "Machine") -> bool:
        """Whether this processor can run code that was compiled for `other`."""
        if self._platform != other._platform:
            return False
        if self.is_arm or not self.features:  # Features are not always reported there.
            return other.cpu in (self.cpu, "generic", "x86-64", "apple-m1") and (
                other in ARCHITECTURES.values() or other.features == self.features
            )
        needed = [flag[1:] for flag in other.features.split(",") if flag.startswith("+")]
        return all(map(self.has, needed)) and (bool(needed) or other.cpu in (self.cpu, "x86-64"))

    def processor(self, threads: int) -> Processor:
        """This machine, as the CPU schedule describes one."""
        width = 64 if self.has("avx512f") else 32 if self.has("avx") else 16
        registers = 32 if self.is_arm or width == 64 else 16
        converts_half = self.is_arm or self.has("f16c")
        return Processor(
            width,
            registers,
            converts_half,
            threads,
            non_temporal_stores=not self.is_arm,
            has_fma=self.is_arm or self.has("fma"),
        )


ARCHITECTURES = {
    "x86-64": Machine(_X86, "x86-64", ""),
    "x86-64-v3": Machine(_X86, "x86-64-v3", _V3),
    "x86-64-v4": Machine(_X86, "x86-64-v4", _V4),
    "aarch64": Machine("aarch64-unknown-linux-gnu", "generic", "+neon"),
    "apple-m1": Machine("arm64-apple-darwin", "apple-m1", "+neon"),
}


def named(arch: str | None) -> Machine:
    """The machine that an `arch` argument names. None is this one."""
    if arch is None:
        return host()
    if not isinstance(arch, str) or arch not in ARCHITECTURES:
        raise InvalidArgument(f"llvm has no arch {arch!r}; there are: {', '.join(ARCHITECTURES)}")
    return ARCHITECTURES[arch]


def binding() -> Any:
    """`llvmlite.binding`. It is imported on first use, since no other interpreter needs it."""
    if os.name != "posix":
        raise DeviceUnavailable("llvm needs POSIX threads, as on Linux and macOS")
    try:
        import llvmlite.binding
    except (ImportError, OSError) as error:
        raise DeviceUnavailable(f"llvm needs llvmlite: `pip install llvmlite` ({error})") from None
    return llvmlite.binding


@cache
def host() -> Machine:
    """This machine."""
    with LLVM_LOCK:
        llvm = binding()
        try:
            features = llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # Not every system reports them. The CPU's name then implies them.
            features = ""
        return Machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *_own_quotas()])


@cache
def _own_quotas() -> list[int]:
    return list(quotas(Path("/")))


def quotas(root: Path) -> Iterator[int]:
    """The CPU quotas, in cores, of this process's cgroups and their ancestors, in v1 or v2."""
    try:
        lines = (root / "proc/self/cgroup").read_text(errors="replace").splitlines()
    except OSError as error:
        signals.reraise(error)
        return
    for controllers, _, group in (line.partition(":")[2].partition(":") for line in lines):
        if not controllers or "cpu" in controllers.split(","):
            names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            for ancestor in (Path(group.strip("/")), *Path(group.strip("/")).parents):
                folder = root / "sys/fs/cgroup" / controllers / ancestor
                with signals.suppress(OSError, ValueError):  # No such file, or the quota is "max".
                    text = " ".join((folder / name).read_text() for name in names)
                    quota, period = map(int, text.split())
                    if quota > 0 and period > 0:
                        yield math.ceil(quota / period)
