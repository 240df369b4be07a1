; Divides the workers of pool.ll evenly between the plans that are running at once.
;
; A caller takes a slot at its plan's first launch of several tasks, and keeps it until the plan ends.
; With `k` callers, workers 1 to `k - 1` sleep, since the callers need their cores. Worker `w` of the
; rest serves caller `w mod k`, or any other if that one has nothing to do. It chooses again after
; each task, so a caller that arrives or leaves in the middle of another's launch takes effect at once.

declare i64 @llvm.ctpop.i64(i64)
declare i64 @llvm.cttz.i64(i64, i1)

; The slot for the lowest bit of `bits`.
define internal ptr @slot_of(ptr %pool, i64 %bits) nounwind {
  %first = getelementptr %pool, ptr %pool, i64 0, i32 2
  %threads.at = getelementptr %slot, ptr %first, i64 0, i32 1
  %threads = load i64, ptr %threads.at
  %end = getelementptr %slot, ptr null, i64 0, i32 4, i64 %threads
  %size = ptrtoint ptr %end to i64
  %number = call i64 @llvm.cttz.i64(i64 %bits, i1 false)
  %offset = mul i64 %number, %size
  %slot = getelementptr i8, ptr %first, i64 %offset
  ret ptr %slot
}

; The word that has this slot's bit. Slot 0 has its own, which no worker reads while it is alone.
define internal ptr @word_of(ptr %pool, i64 %bit) nounwind {
  %taken.at = getelementptr %pool, ptr %pool, i64 0, i32 2, i32 2
  %guests.at = getelementptr %pool, ptr %pool, i64 0, i32 2, i32 0, i32 6
  %is.first = icmp eq i64 %bit, 1
  %word = select i1 %is.first, ptr %taken.at, ptr %guests.at
  ret ptr %word
}

; The caller's slot, which it takes if it has none yet. Null if all are taken.
define internal ptr @enter(ptr %caller) nounwind {
entry:
  %pool = load ptr, ptr %caller
  %slot.at = getelementptr %caller, ptr %caller, i64 0, i32 1
  %held = load ptr, ptr %slot.at
  %has.one = icmp ne ptr %held, null
  br i1 %has.one, label %done, label %try
try:
  %number = phi i64 [0, %entry], [%following, %refused]
  %bit = shl i64 1, %number
  %word = call ptr @word_of(ptr %pool, i64 %bit)
  %before = atomicrmw or ptr %word, i64 %bit seq_cst
  %owner = and i64 %before, %bit
  %was.free = icmp eq i64 %owner, 0
  br i1 %was.free, label %take, label %refused
refused:
  %following = add i64 %number, 1
  %more = icmp slt i64 %following, $slots
  br i1 %more, label %try, label %done
take:
  %slot = call ptr @slot_of(ptr %pool, i64 %bit)
  store ptr %slot, ptr %slot.at
  %bit.at = getelementptr %caller, ptr %caller, i64 0, i32 2
  store i64 %bit, ptr %bit.at
  ret ptr %slot
done:
  ret ptr %held
}

; Gives up the caller's slot, if it has one, and its core to a worker.
define internal void @leave(ptr %caller) nounwind {
entry:
  %bit.at = getelementptr %caller, ptr %caller, i64 0, i32 2
  %bit = load i64, ptr %bit.at
  %has.one = icmp ne i64 %bit, 0
  br i1 %has.one, label %release, label %done
release:
  %pool = load ptr, ptr %caller
  %word = call ptr @word_of(ptr %pool, i64 %bit)
  atomicrmw sub ptr %word, i64 %bit seq_cst
  call i1 @wake(ptr %pool, i64 1)
  br label %done
done:
  ret void
}

; What the workers in a queue wait to see change. For queue 1 that is the bits of all the callers.
; For queue 0 it is the sum of the guests' bits and of the ends of their jobs and of slot 0's.
define internal i64 @watched(ptr %pool, i64 %queue) nounwind {
entry:
  %guests.at = call ptr @word_of(ptr %pool, i64 2)
  %guests = load atomic i64, ptr %guests.at seq_cst, align 8
  %slots = or i64 %guests, 1
  %for.job = icmp eq i64 %queue, 0
  br i1 %for.job, label %add, label %callers
callers:
  %taken.at = call ptr @word_of(ptr %pool, i64 1)
  %taken = load atomic i64, ptr %taken.at seq_cst, align 8
  %bits = or i64 %guests, %taken
  ret i64 %bits
add:
  %left = phi i64 [%slots, %entry], [%rest, %add]
  %sum = phi i64 [%guests, %entry], [%more, %add]
  %slot = call ptr @slot_of(ptr %pool, i64 %left)
  %end = load atomic i64, ptr %slot seq_cst, align 8
  %more = add i64 %sum, %end
  %below = sub i64 %left, 1
  %rest = and i64 %left, %below
  %any = icmp ne i64 %rest, 0
  br i1 %any, label %add, label %done
done:
  ret i64 %more
}

; Sleeps in a queue for as long as what it watches is `old`.
define internal void @sleep_in(ptr %pool, i64 %queue, i64 %old) nounwind {
entry:
  %sleepers = getelementptr %pool, ptr %pool, i64 0, i32 1, i64 %queue, i32 0
  %condition = getelementptr %pool, ptr %pool, i64 0, i32 1, i64 %queue, i32 1
  call i32 @pthread_mutex_lock(ptr %pool)
  atomicrmw add ptr %sleepers, i64 1 seq_cst
  br label %check
check:
  %latest = call i64 @watched(ptr %pool, i64 %queue)
  %same = icmp eq i64 %latest, %old
  br i1 %same, label %wait, label %done
wait:
  call i32 @pthread_cond_wait(ptr %condition, ptr %pool)
  br label %check
done:
  atomicrmw sub ptr %sleepers, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr %pool)
  ret void
}

; Wakes a queue, after a change to what it watches. Says whether it was empty.
define internal i1 @wake(ptr %pool, i64 %queue) nounwind {
entry:
  %sleepers = getelementptr %pool, ptr %pool, i64 0, i32 1, i64 %queue, i32 0
  %asleep = load atomic i64, ptr %sleepers seq_cst, align 8
  %is.empty = icmp eq i64 %asleep, 0
  br i1 %is.empty, label %done, label %rouse
rouse:
  %condition = getelementptr %pool, ptr %pool, i64 0, i32 1, i64 %queue, i32 1
  call i32 @pthread_mutex_lock(ptr %pool)
  call i32 @pthread_mutex_unlock(ptr %pool)
  call i32 @pthread_cond_broadcast(ptr %condition)
  br label %done
done:
  ret i1 %is.empty
}

; Does a task for one of the `callers`, trying them in turn from number `first`. Says whether it did.
define internal i1 @serve(ptr %pool, i64 %callers, i64 %first, i64 %home, ptr %scratch) nounwind {
entry:
  %guests.at = call ptr @word_of(ptr %pool, i64 2)
  %count = call i64 @llvm.ctpop.i64(i64 %callers)
  %last = add i64 %first, %count
  br label %next
next:
  %turn = phi i64 [0, %entry], [%following, %advance]
  %left = phi i64 [%callers, %entry], [%wrapped, %advance]
  %is.due = icmp sge i64 %turn, %first
  br i1 %is.due, label %visit, label %advance
visit:
  %slot = call ptr @slot_of(ptr %pool, i64 %left)
  %end = load atomic i64, ptr %slot acquire, align 8
  %helped = call i1 @help(ptr %slot, i64 %end, i64 %home, i1 true, ptr %guests.at, ptr %scratch)
  br i1 %helped, label %served, label %advance
advance:
  %below = sub i64 %left, 1
  %rest = and i64 %left, %below
  %any = icmp ne i64 %rest, 0
  %wrapped = select i1 %any, i64 %rest, i64 %callers
  %following = add i64 %turn, 1
  %more = icmp slt i64 %following, %last
  br i1 %more, label %next, label %idle
served:
  ret i1 true
idle:
  ret i1 false
}

; A worker's life for as long as there are guests.
define internal void @share(ptr %pool, i64 %home, ptr %scratch) nounwind {
entry:
  br label %choose
choose:
  %news = call i64 @watched(ptr %pool, i64 0)
  %callers = call i64 @watched(ptr %pool, i64 1)
  %has.guests = icmp ugt i64 %callers, 1
  br i1 %has.guests, label %count, label %done
count:
  %k = call i64 @llvm.ctpop.i64(i64 %callers)
  %has.core = icmp sge i64 %home, %k
  br i1 %has.core, label %work, label %rest
rest:
  call void @sleep_in(ptr %pool, i64 1, i64 %callers)
  br label %choose
work:
  %first = urem i64 %home, %k
  %served = call i1 @serve(ptr %pool, i64 %callers, i64 %first, i64 %home, ptr %scratch)
  br i1 %served, label %choose, label %watch
watch:
  %spins = phi i64 [0, %work], [%spun, %spin]
  %latest = call i64 @watched(ptr %pool, i64 0)
  %same = icmp eq i64 %latest, %news
  br i1 %same, label %spin, label %choose
spin:
  call void @relax()
  %spun = add i64 %spins, 1
  %stays = icmp slt i64 %spun, $spins
  br i1 %stays, label %watch, label %retire
retire:
  call void @sleep_in(ptr %pool, i64 0, i64 %news)
  br label %choose
done:
  ret void
}
