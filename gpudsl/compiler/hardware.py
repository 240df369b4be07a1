"""What the compiler needs to know about a target."""

from dataclasses import dataclass

TINY = 4  # An inner axis this short is unrolled, and a stride this small is part of the code.


@dataclass(frozen=True)
class Limits:
    """What fusion must keep within, on any kind of device.

    Attributes:
        operations: Scalar operations in one kernel. Code generation is superlinear past this.
        buffers: Buffers that one kernel reads and writes.
        table_bytes: Scratch that a kernel may keep for each row it is working on.
        rows: Independent rows needed to keep the device busy.
        lanes: How many neighbouring rows one worker takes together.
        serial_work: Work, in additions, that is not worth a launch of its own to spread out.
    """

    operations: int = 480
    buffers: int = 30
    table_bytes: int = 256 << 10
    rows: int = 32
    lanes: int = 32
    serial_work: int = 1 << 17


@dataclass(frozen=True)
class Processor:
    """A CPU, as its schedule sees it.

    Attributes:
        vector_bytes: The width of a vector register.
        registers: How many of those there are.
        converts_half: Whether an instruction converts between float16 and float32.
        threads: Sets how finely work is cut into tasks, which never changes a result.
    """

    vector_bytes: int
    registers: int
    converts_half: bool
    threads: int = 1
