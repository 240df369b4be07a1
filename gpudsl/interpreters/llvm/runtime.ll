; The native runtime: runs a whole plan in one call, sharing each launch's tasks with a thread pool.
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
;
; The caller of a launch publishes a job, sets the open bit of `state`, and starts on the tasks
; itself. A worker adds 2 to `state`, and helps only if that bit was set. The caller then clears the
; bit and waits for `state` to reach zero, so it never waits for a worker that has yet to wake.
; A caller that finds the pool busy with another thread's launch does its tasks alone.

; A job is its kernel, arguments, task count, cancel flag, range count, cursors and direction. Each thread has
; a range of the tasks, so that in a loop a block of data stays with one core. It starts on its own,
; and then steals from the others. A range's cursor counts the tasks that have been taken from it.
; Every other job takes each range backwards, and so starts on the blocks that are still in the cache.
%job = type { ptr, ptr, i64, ptr, i64, ptr, i64, [9 x i64] }
%cursor = type [16 x i64]
; A pool is its epoch, state, busy flag, sleeper count, job, mutex and condition variable.
; Each has a cache line or two.
%pool = type { [16 x i64], [16 x i64], [8 x i64], [8 x i64], %job, [16 x i64], [16 x i64] }

declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_detach(ptr)
declare i32 @sched_yield()
declare ptr @memcpy(ptr, ptr, i64)

; The cursors follow the pool in memory.
define void @init_pool(ptr %pool, i64 %threads) nounwind {
  %job = getelementptr %pool, ptr %pool, i64 0, i32 4
  %cursors = getelementptr %pool, ptr %pool, i64 1
  call void @set_ranges(ptr %job, i64 %threads, ptr %cursors)
  %mutex = getelementptr %pool, ptr %pool, i64 0, i32 5
  %condition = getelementptr %pool, ptr %pool, i64 0, i32 6
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  ret void
}

; The worker finds its pool and its range at the start of its scratch. Gives pthread_create's error.
define i32 @start_worker(ptr %pool, ptr %scratch, i64 %home) nounwind {
  %home.at = getelementptr i64, ptr %scratch, i64 1
  store i64 %home, ptr %home.at
  %handle = alloca ptr
  store ptr %pool, ptr %scratch
  %error = call i32 @pthread_create(ptr %handle, ptr null, ptr @worker, ptr %scratch)
  %started = icmp eq i32 %error, 0
  br i1 %started, label %detach, label %done
detach:
  %thread = load ptr, ptr %handle
  call i32 @pthread_detach(ptr %thread)
  br label %done
done:
  ret i32 %error
}

define internal void @set_ranges(ptr %job, i64 %ranges, ptr %cursors) nounwind {
  %ranges.at = getelementptr %job, ptr %job, i64 0, i32 4
  store i64 %ranges, ptr %ranges.at
  %cursors.at = getelementptr %job, ptr %job, i64 0, i32 5
  store ptr %cursors, ptr %cursors.at
  %backwards.at = getelementptr %job, ptr %job, i64 0, i32 6
  store i64 1, ptr %backwards.at
  ret void
}

define internal void @set_job(ptr %job, ptr %kernel, ptr %arguments, i64 %tasks, ptr %cancel) nounwind {
entry:
  store ptr %kernel, ptr %job
  %arguments.at = getelementptr %job, ptr %job, i64 0, i32 1
  store ptr %arguments, ptr %arguments.at
  %tasks.at = getelementptr %job, ptr %job, i64 0, i32 2
  store i64 %tasks, ptr %tasks.at
  %cancel.at = getelementptr %job, ptr %job, i64 0, i32 3
  store ptr %cancel, ptr %cancel.at
  %ranges.at = getelementptr %job, ptr %job, i64 0, i32 4
  %ranges = load i64, ptr %ranges.at
  %cursors.at = getelementptr %job, ptr %job, i64 0, i32 5
  %cursors = load ptr, ptr %cursors.at
  %backwards.at = getelementptr %job, ptr %job, i64 0, i32 6
  %was = load i64, ptr %backwards.at
  %backwards = xor i64 %was, 1
  store i64 %backwards, ptr %backwards.at
  br label %reset
reset:
  %range = phi i64 [0, %entry], [%following, %reset]
  %cursor = getelementptr %cursor, ptr %cursors, i64 %range
  store i64 0, ptr %cursor
  %following = add i64 %range, 1
  %more = icmp slt i64 %following, %ranges
  br i1 %more, label %reset, label %done
done:
  ret void
}

; The first task of a range, which is `range * tasks / ranges` rounded up.
define internal i64 @range_start(i64 %range, i64 %tasks, i64 %ranges) nounwind {
  %scaled = mul i64 %range, %tasks
  %padded = add i64 %scaled, %ranges
  %rounded = sub i64 %padded, 1
  %start = udiv i64 %rounded, %ranges
  ret i64 %start
}

define internal void @take_tasks(ptr %job, i64 %home, ptr %scratch) nounwind {
entry:
  %kernel = load ptr, ptr %job
  %arguments.at = getelementptr %job, ptr %job, i64 0, i32 1
  %arguments = load ptr, ptr %arguments.at
  %tasks.at = getelementptr %job, ptr %job, i64 0, i32 2
  %tasks = load i64, ptr %tasks.at
  %cancel.at = getelementptr %job, ptr %job, i64 0, i32 3
  %cancel = load ptr, ptr %cancel.at
  %ranges.at = getelementptr %job, ptr %job, i64 0, i32 4
  %ranges = load i64, ptr %ranges.at
  %cursors.at = getelementptr %job, ptr %job, i64 0, i32 5
  %cursors = load ptr, ptr %cursors.at
  %backwards.at = getelementptr %job, ptr %job, i64 0, i32 6
  %backwards = load i64, ptr %backwards.at
  %is.backwards = trunc i64 %backwards to i1
  br label %visit
visit:
  %range = phi i64 [%home, %entry], [%onward, %leave]
  %following = add i64 %range, 1
  %start = call i64 @range_start(i64 %range, i64 %tasks, i64 %ranges)
  %stop = call i64 @range_start(i64 %following, i64 %tasks, i64 %ranges)
  %length = sub i64 %stop, %start
  %cursor = getelementptr %cursor, ptr %cursors, i64 %range
  br label %look
look:
  %seen = load atomic i64, ptr %cursor monotonic, align 8
  %any = icmp slt i64 %seen, %length
  %flag = load atomic i64, ptr %cancel monotonic, align 8
  %wanted = icmp eq i64 %flag, 0
  %go = and i1 %any, %wanted
  br i1 %go, label %claim, label %leave
claim:
  %taken = atomicrmw add ptr %cursor, i64 1 monotonic
  %exists = icmp slt i64 %taken, %length
  br i1 %exists, label %run, label %leave
run:
  %rising = add i64 %start, %taken
  %below = xor i64 %taken, -1
  %falling = add i64 %stop, %below
  %task = select i1 %is.backwards, i64 %falling, i64 %rising
  call void %kernel(ptr %arguments, i64 %task, ptr %scratch)
  br label %look
leave:
  %wraps = icmp eq i64 %following, %ranges
  %onward = select i1 %wraps, i64 0, i64 %following
  %back = icmp eq i64 %onward, %home
  br i1 %back, label %done, label %visit
done:
  ret void
}

; Spins for a moment after each job, since launches come in bursts, and then sleeps.
define internal ptr @worker(ptr %scratch) nounwind {
entry:
  %pool = load ptr, ptr %scratch
  %home.at = getelementptr i64, ptr %scratch, i64 1
  %home = load i64, ptr %home.at
  %state = getelementptr %pool, ptr %pool, i64 0, i32 1
  %sleepers = getelementptr %pool, ptr %pool, i64 0, i32 3
  %job = getelementptr %pool, ptr %pool, i64 0, i32 4
  %mutex = getelementptr %pool, ptr %pool, i64 0, i32 5
  %condition = getelementptr %pool, ptr %pool, i64 0, i32 6
  br label %watch
watch:
  %seen = phi i64 [0, %entry], [%seen, %spin], [%seen, %wake], [%epoch, %leave]
  %spins = phi i64 [0, %entry], [%spun, %spin], [0, %wake], [0, %leave]
  %epoch = load atomic i64, ptr %pool acquire, align 8
  %news = icmp ne i64 %epoch, %seen
  br i1 %news, label %join, label %spin
spin:
  call void @relax()
  %spun = add i64 %spins, 1
  %patient = icmp slt i64 %spun, $spins
  br i1 %patient, label %watch, label %retire
retire:
  call i32 @pthread_mutex_lock(ptr %mutex)
  atomicrmw add ptr %sleepers, i64 1 seq_cst
  br label %check
check:
  %latest = load atomic i64, ptr %pool seq_cst, align 8
  %same = icmp eq i64 %latest, %seen
  br i1 %same, label %sleep, label %wake
sleep:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %check
wake:
  atomicrmw sub ptr %sleepers, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %watch
join:
  %before = atomicrmw add ptr %state, i64 2 acq_rel
  %open = trunc i64 %before to i1
  br i1 %open, label %help, label %leave
help:
  call void @take_tasks(ptr %job, i64 %home, ptr %scratch)
  br label %leave
leave:
  atomicrmw sub ptr %state, i64 2 acq_rel
  br label %watch
}

define internal void @launch(ptr %pool, ptr %kernel, ptr %arguments, i64 %tasks, ptr %cancel, ptr %scratch) nounwind {
entry:
  %own = alloca %job
  %cursor = alloca i64
  %state = getelementptr %pool, ptr %pool, i64 0, i32 1
  %busy = getelementptr %pool, ptr %pool, i64 0, i32 2
  %sleepers = getelementptr %pool, ptr %pool, i64 0, i32 3
  %job = getelementptr %pool, ptr %pool, i64 0, i32 4
  %mutex = getelementptr %pool, ptr %pool, i64 0, i32 5
  %condition = getelementptr %pool, ptr %pool, i64 0, i32 6
  %several = icmp sgt i64 %tasks, 1
  %pooled = icmp ne ptr %pool, null
  %share = and i1 %several, %pooled
  br i1 %share, label %reserve, label %alone
reserve:
  %taken = atomicrmw xchg ptr %busy, i64 1 acquire
  %free = icmp eq i64 %taken, 0
  br i1 %free, label %publish, label %alone
alone:
  call void @set_ranges(ptr %own, i64 1, ptr %cursor)
  call void @set_job(ptr %own, ptr %kernel, ptr %arguments, i64 %tasks, ptr %cancel)
  call void @take_tasks(ptr %own, i64 0, ptr %scratch)
  ret void
publish:
  call void @set_job(ptr %job, ptr %kernel, ptr %arguments, i64 %tasks, ptr %cancel)
  atomicrmw or ptr %state, i64 1 acq_rel
  atomicrmw add ptr %pool, i64 1 seq_cst
  %asleep = load atomic i64, ptr %sleepers seq_cst, align 8
  %any = icmp ne i64 %asleep, 0
  br i1 %any, label %rouse, label %work
rouse:
  call i32 @pthread_mutex_lock(ptr %mutex)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_broadcast(ptr %condition)
  br label %work
work:
  call void @take_tasks(ptr %job, i64 0, ptr %scratch)
  atomicrmw and ptr %state, i64 -2 acq_rel
  br label %await
await:
  %spins = phi i64 [0, %work], [%spun, %spin], [%spun, %yield]
  %helpers = load atomic i64, ptr %state acquire, align 8
  %finished = icmp eq i64 %helpers, 0
  br i1 %finished, label %release, label %spin
spin:
  call void @relax()
  %spun = add i64 %spins, 1
  %patient = icmp slt i64 %spun, $spins
  br i1 %patient, label %await, label %yield
yield:
  call i32 @sched_yield()
  br label %await
release:
  store atomic i64 0, ptr %busy release, align 8
  ret void
}

define void @run_plan(ptr %pool, ptr %plan, ptr %frame, ptr %scratch) nounwind {
entry:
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
  call void @run_wavefront(ptr %pool, ptr %queue, i64 %most, i64 %queued, i64 %blocks, i64 %parts, ptr %cancel, ptr %scratch)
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
  call void @launch(ptr %pool, ptr %kernel, ptr %arguments, i64 %tasks, ptr %cancel, ptr %scratch)
  br label %next
done:
  ret void
}
