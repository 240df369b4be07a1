; The native runtime: runs a whole plan in one call. pool.ll shares out each launch's tasks.
;
; A plan is bytecode, an array of i64: the largest argument count, the most stages of a wavefront,
; and then instructions. A launch is its kernel's address, its task count, its argument count, and a
; (slot, offset) pair for each argument, whose value is frame[slot] + offset. frame[0] is zero, and
; frame[1] is the cancel flag.
;
; A small number in place of the kernel is the opcode of a control instruction. 0 ends the plan.
; 1 jumps by the number of words in the task count's place, from its own end, and 2 does so if the
; byte that its argument points to is zero. 3 swaps the two frame slots that its arguments name.
; 4 stores its second argument in the slot that its first names. 5 jumps if its argument is zero.
; 6 adds its arguments to the queue of wavefront.ll, as a record. 7 runs the queue if that has as
; many stages as are in the task count's place. Its arguments are the blocks and the parts.

declare ptr @memcpy(ptr, ptr, i64)

define void @run_plan(ptr %pool, ptr %plan, ptr %frame, ptr %scratch) nounwind {
entry:
  %caller = alloca %caller
  %arrival = insertvalue %caller zeroinitializer, ptr %pool, 0
  store %caller %arrival, ptr %caller
  %most = load i64, ptr %plan
  %room = add i64 %most, 1
  %before = alloca i64, i64 %room
  %arguments = getelementptr i64, ptr %before, i64 1
  %cancel = getelementptr i64, ptr %frame, i64 1
  store ptr %cancel, ptr %before
  %capacity.at = getelementptr i64, ptr %plan, i64 1
  %capacity = load i64, ptr %capacity.at
  %words = mul i64 %capacity, %most
  %queue = alloca i64, i64 %words
  %first = getelementptr i64, ptr %plan, i64 2
  br label %next
next:
  %record = phi ptr [%first, %entry], [%pair, %go], [%pair, %test], [%pair, %swap], [%pair, %set], [%pair, %compare], [%target, %jump], [%pair, %single], [%pair, %enqueue], [%pair, %inspect], [%pair, %flush]
  %queued = phi i64 [0, %entry], [%queued, %go], [%queued, %test], [%queued, %swap], [%queued, %set], [%queued, %compare], [%queued, %jump], [%queued, %single], [%longer, %enqueue], [%queued, %inspect], [0, %flush]
  %cancelled = load atomic i64, ptr %cancel monotonic, align 8
  %more = icmp eq i64 %cancelled, 0
  br i1 %more, label %read, label %done
read:
  %kernel = load ptr, ptr %record
  %tasks.at = getelementptr i64, ptr %record, i64 1
  %tasks = load i64, ptr %tasks.at
  %count.at = getelementptr i64, ptr %record, i64 2
  %count = load i64, ptr %count.at
  %pairs = getelementptr i64, ptr %record, i64 3
  br label %argument
argument:
  %number = phi i64 [0, %read], [%following, %resolve]
  %pair = getelementptr [2 x i64], ptr %pairs, i64 %number
  %pending = icmp slt i64 %number, %count
  br i1 %pending, label %resolve, label %decide
resolve:
  %slot = load i64, ptr %pair
  %offset.at = getelementptr i64, ptr %pair, i64 1
  %offset = load i64, ptr %offset.at
  %base.at = getelementptr i64, ptr %frame, i64 %slot
  %base = load i64, ptr %base.at
  %value = add i64 %base, %offset
  %value.at = getelementptr i64, ptr %arguments, i64 %number
  store i64 %value, ptr %value.at
  %following = add i64 %number, 1
  br label %argument
decide:
  %kind = ptrtoint ptr %kernel to i64
  switch i64 %kind, label %dispatch [i64 0, label %done  i64 1, label %jump  i64 2, label %test  i64 3, label %swap  i64 4, label %set  i64 5, label %compare  i64 6, label %enqueue  i64 7, label %inspect]
dispatch:
  %lone = icmp eq i64 %tasks, 1
  br i1 %lone, label %single, label %go
single:
  call void %kernel(ptr %arguments, i64 0, ptr %scratch)
  br label %next
enqueue:
  %used = mul i64 %queued, %most
  %stage = getelementptr i64, ptr %queue, i64 %used
  %bytes = shl i64 %count, 3
  call ptr @memcpy(ptr %stage, ptr %arguments, i64 %bytes)
  %stage.cancel = getelementptr i64, ptr %stage, i64 3
  store ptr %cancel, ptr %stage.cancel
  %longer = add i64 %queued, 1
  br label %next
inspect:
  %due = icmp sge i64 %queued, %tasks
  br i1 %due, label %flush, label %next
flush:
  %blocks = load i64, ptr %arguments
  %parts.at = getelementptr i64, ptr %arguments, i64 1
  %parts = load i64, ptr %parts.at
  call void @run_wavefront(ptr %caller, ptr %queue, i64 %most, i64 %queued, i64 %blocks, i64 %parts, ptr %cancel, ptr %scratch)
  br label %next
set:
  %place = load i64, ptr %arguments
  %place.at = getelementptr i64, ptr %frame, i64 %place
  %word.at = getelementptr i64, ptr %arguments, i64 1
  %word = load i64, ptr %word.at
  store i64 %word, ptr %place.at
  br label %next
compare:
  %difference = load i64, ptr %arguments
  %differs = icmp ne i64 %difference, 0
  br i1 %differs, label %next, label %jump
test:
  %flag.at = load ptr, ptr %arguments
  %flag = load i8, ptr %flag.at
  %holds = icmp ne i8 %flag, 0
  br i1 %holds, label %next, label %jump
jump:
  %target = getelementptr i64, ptr %pair, i64 %tasks
  br label %next
swap:
  %one = load i64, ptr %arguments
  %one.at = getelementptr i64, ptr %frame, i64 %one
  %second.at = getelementptr i64, ptr %arguments, i64 1
  %other = load i64, ptr %second.at
  %other.at = getelementptr i64, ptr %frame, i64 %other
  %one.value = load i64, ptr %one.at
  %other.value = load i64, ptr %other.at
  store i64 %other.value, ptr %one.at
  store i64 %one.value, ptr %other.at
  br label %next
go:
  call void @launch(ptr %caller, ptr %kernel, ptr %arguments, i64 %tasks, ptr %cancel, ptr %scratch)
  br label %next
done:
  call void @leave(ptr %caller)
  ret void
}
