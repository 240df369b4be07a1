; A thread pool that shares out the tasks of one launch at a time.
;
; Each thread has a fixed range of the tasks, so that in a loop a block of data stays with one core.
; It steals from other ranges only after waiting a while, since a stolen block has to move to its
; cache and back. Every other job takes each range backwards, and so starts on what is still cached.
;
; A cache line can take 250 ns to reach another core, so a launch moves few: the job to the workers,
; and each worker's tally back. Nothing is reset between jobs. Instead the tasks of all jobs are
; counted on from each other: a job has the numbers from `base` to `end`, and a counter that holds
; `base + n` has counted n of its tasks. A lower value is left from an earlier job, and means none.
;
; A job is over once the tallies add up. So the caller never waits for a worker that has yet to wake,
; and a job's other fields are valid for as long as a thread holds one of its tasks.

; A job is its end, base, kernel, arguments, cancel flag and direction.
%job = type { i64, i64, ptr, ptr, ptr, i64, [10 x i64] }
; Each thread has a cursor, for the tasks taken from its range, and a tally of those that it has done.
%thread = type { [16 x i64], [16 x i64] }
; A pool is its job, thread count, busy flag, whether the last job had help, sleeper count, mutex
; and condition variable. What different threads write is 128 bytes apart. The threads come last.
%pool = type { %job, [16 x i64], i64, [15 x i64], [16 x i64], [16 x i64], [16 x i64], [0 x %thread] }

declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_detach(ptr)
declare i32 @sched_yield()
declare i64 @llvm.smax.i64(i64, i64)

; The pool's memory must be zeros.
define void @init_pool(ptr %pool, i64 %threads) nounwind {
  %threads.at = getelementptr %pool, ptr %pool, i64 0, i32 1
  store i64 %threads, ptr %threads.at
  %mutex = getelementptr %pool, ptr %pool, i64 0, i32 5
  %condition = getelementptr %pool, ptr %pool, i64 0, i32 6
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  ret void
}

; The worker finds its pool and its number at the start of its scratch. Gives pthread_create's error.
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

; The first task of a range, which is `range * tasks / ranges` rounded up.
define internal i64 @range_start(i64 %range, i64 %tasks, i64 %ranges) nounwind {
  %scaled = mul i64 %range, %tasks
  %padded = add i64 %scaled, %ranges
  %rounded = sub i64 %padded, 1
  %start = udiv i64 %rounded, %ranges
  ret i64 %start
}

; Does what is left of one range, and gives how many tasks that was. If the job is cancelled they are
; only counted. If it is over, its cursors have passed their ends, and nothing is taken.
define internal i64 @take_range(ptr %pool, i64 %range, i64 %base, i64 %tasks, ptr %scratch) nounwind {
entry:
  %threads.at = getelementptr %pool, ptr %pool, i64 0, i32 1
  %threads = load i64, ptr %threads.at
  %following = add i64 %range, 1
  %start = call i64 @range_start(i64 %range, i64 %tasks, i64 %threads)
  %stop = call i64 @range_start(i64 %following, i64 %tasks, i64 %threads)
  %length = sub i64 %stop, %start
  %cursor = getelementptr %pool, ptr %pool, i64 0, i32 7, i64 %range, i32 0
  br label %look
look:
  %count = phi i64 [0, %entry], [%count, %claim], [%more, %prepare], [%more, %run]
  %seen = load atomic i64, ptr %cursor monotonic, align 8
  %current = call i64 @llvm.smax.i64(i64 %seen, i64 %base)
  %taken = sub i64 %current, %base
  %any = icmp slt i64 %taken, %length
  br i1 %any, label %claim, label %done
claim:
  %next = add i64 %current, 1
  %exchange = cmpxchg ptr %cursor, i64 %seen, i64 %next monotonic monotonic
  %won = extractvalue { i64, i1 } %exchange, 1
  br i1 %won, label %prepare, label %look
prepare:
  %more = add i64 %count, 1
  %cancel.at = getelementptr %job, ptr %pool, i64 0, i32 4
  %cancel = load ptr, ptr %cancel.at
  %flag = load atomic i64, ptr %cancel monotonic, align 8
  %wanted = icmp eq i64 %flag, 0
  br i1 %wanted, label %run, label %look
run:
  %kernel.at = getelementptr %job, ptr %pool, i64 0, i32 2
  %kernel = load ptr, ptr %kernel.at
  %arguments.at = getelementptr %job, ptr %pool, i64 0, i32 3
  %arguments = load ptr, ptr %arguments.at
  %backwards.at = getelementptr %job, ptr %pool, i64 0, i32 5
  %backwards = load i64, ptr %backwards.at
  %is.backwards = trunc i64 %backwards to i1
  %rising = add i64 %start, %taken
  %below = xor i64 %taken, -1
  %falling = add i64 %stop, %below
  %task = select i1 %is.backwards, i64 %falling, i64 %rising
  call void %kernel(ptr %arguments, i64 %task, ptr %scratch)
  br label %look
done:
  ret i64 %count
}

; Does what is left of every range but `home`, and gives how many tasks that was.
define internal i64 @steal(ptr %pool, i64 %home, i64 %base, i64 %tasks, ptr %scratch) nounwind {
entry:
  %threads.at = getelementptr %pool, ptr %pool, i64 0, i32 1
  %threads = load i64, ptr %threads.at
  br label %next
next:
  %last = phi i64 [%home, %entry], [%range, %visit]
  %count = phi i64 [0, %entry], [%more, %visit]
  %following = add i64 %last, 1
  %range = urem i64 %following, %threads
  %back = icmp eq i64 %range, %home
  br i1 %back, label %done, label %visit
visit:
  %taken = call i64 @take_range(ptr %pool, i64 %range, i64 %base, i64 %tasks, ptr %scratch)
  %more = add i64 %count, %taken
  br label %next
done:
  ret i64 %count
}

; Spins for a moment after each job, since launches come in bursts, and then sleeps.
define internal ptr @worker(ptr %scratch) nounwind {
entry:
  %pool = load ptr, ptr %scratch
  %home.at = getelementptr i64, ptr %scratch, i64 1
  %home = load i64, ptr %home.at
  %base.at = getelementptr %job, ptr %pool, i64 0, i32 1
  %sleepers = getelementptr %pool, ptr %pool, i64 0, i32 4
  %mutex = getelementptr %pool, ptr %pool, i64 0, i32 5
  %condition = getelementptr %pool, ptr %pool, i64 0, i32 6
  %tally = getelementptr %pool, ptr %pool, i64 0, i32 7, i64 %home, i32 1
  br label %start
start:
  %seen = phi i64 [0, %entry], [%seen, %wake], [%end, %join], [%end, %help]
  %seen.base = phi i64 [0, %entry], [%seen, %wake], [%end, %join], [%base, %help]
  %counted = phi i64 [0, %entry], [%seen, %wake], [%end, %join], [%own, %help]
  br label %watch
watch:
  %spins = phi i64 [0, %start], [%spun, %linger], [%spun, %idle], [%spun, %report]
  %end = load atomic i64, ptr %pool acquire, align 8
  %news = icmp ne i64 %end, %seen
  br i1 %news, label %join, label %spin
spin:
  call void @relax()
  %spun = add i64 %spins, 1
  %is.due = icmp eq i64 %spins, $patience
  br i1 %is.due, label %idle, label %linger
linger:
  %stays = icmp slt i64 %spun, $spins
  br i1 %stays, label %watch, label %retire
idle:
  %seen.tasks = sub i64 %seen, %seen.base
  %stolen = call i64 @steal(ptr %pool, i64 %home, i64 %seen.base, i64 %seen.tasks, ptr %scratch)
  %none = icmp eq i64 %stolen, 0
  br i1 %none, label %watch, label %report
report:
  %all = add i64 %counted, %stolen
  store atomic i64 %all, ptr %tally release, align 8
  br label %watch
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
  br label %start
join:
  ; A base that is not below the end belongs to a later job, so this one is over.
  %base = load atomic i64, ptr %base.at monotonic, align 8
  %tasks = sub i64 %end, %base
  %is.open = icmp sgt i64 %tasks, 0
  br i1 %is.open, label %help, label %start
help:
  %done = call i64 @take_range(ptr %pool, i64 %home, i64 %base, i64 %tasks, ptr %scratch)
  %own = add i64 %base, %done
  store atomic i64 %own, ptr %tally release, align 8
  br label %start
}

; How many tasks the workers have finished of the job that starts at `base`.
define internal i64 @sum_tallies(ptr %pool, i64 %base) nounwind {
entry:
  %threads.at = getelementptr %pool, ptr %pool, i64 0, i32 1
  %threads = load i64, ptr %threads.at
  br label %next
next:
  %thread = phi i64 [1, %entry], [%following, %next]
  %sum = phi i64 [0, %entry], [%more, %next]
  %tally.at = getelementptr %pool, ptr %pool, i64 0, i32 7, i64 %thread, i32 1
  %tally = load atomic i64, ptr %tally.at acquire, align 8
  %current = call i64 @llvm.smax.i64(i64 %tally, i64 %base)
  %count = sub i64 %current, %base
  %more = add i64 %sum, %count
  %following = add i64 %thread, 1
  %any = icmp slt i64 %following, %threads
  br i1 %any, label %next, label %done
done:
  ret i64 %more
}

; Runs all of a launch's tasks. A caller that finds the pool busy, or has none, does them alone.
define internal void @launch(ptr %pool, ptr %kernel, ptr %arguments, i64 %tasks, ptr %cancel, ptr %scratch) nounwind {
entry:
  %busy = getelementptr %pool, ptr %pool, i64 0, i32 2
  %helped.at = getelementptr %pool, ptr %pool, i64 0, i32 3
  %sleepers = getelementptr %pool, ptr %pool, i64 0, i32 4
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
  %task = phi i64 [0, %entry], [0, %reserve], [%following, %run]
  %flag = load atomic i64, ptr %cancel monotonic, align 8
  %wanted = icmp eq i64 %flag, 0
  %exists = icmp slt i64 %task, %tasks
  %go = and i1 %wanted, %exists
  br i1 %go, label %run, label %done
run:
  call void %kernel(ptr %arguments, i64 %task, ptr %scratch)
  %following = add i64 %task, 1
  br label %alone
publish:
  %base = load atomic i64, ptr %pool monotonic, align 8
  %backwards.at = getelementptr %job, ptr %pool, i64 0, i32 5
  %was = load i64, ptr %backwards.at
  %backwards = xor i64 %was, 1
  store i64 %backwards, ptr %backwards.at
  %kernel.at = getelementptr %job, ptr %pool, i64 0, i32 2
  store ptr %kernel, ptr %kernel.at
  %arguments.at = getelementptr %job, ptr %pool, i64 0, i32 3
  store ptr %arguments, ptr %arguments.at
  %cancel.at = getelementptr %job, ptr %pool, i64 0, i32 4
  store ptr %cancel, ptr %cancel.at
  %base.at = getelementptr %job, ptr %pool, i64 0, i32 1
  store atomic i64 %base, ptr %base.at monotonic, align 8
  %end = add i64 %base, %tasks
  store atomic i64 %end, ptr %pool seq_cst, align 8
  %asleep = load atomic i64, ptr %sleepers seq_cst, align 8
  %are.awake = icmp eq i64 %asleep, 0
  br i1 %are.awake, label %work, label %rouse
rouse:
  call i32 @pthread_mutex_lock(ptr %mutex)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_broadcast(ptr %condition)
  br label %work
work:
  ; It does not wait to steal from workers that are asleep, or that missed the last job.
  %helped = load i64, ptr %helped.at
  %was.helped = icmp ne i64 %helped, 0
  %expects.help = and i1 %are.awake, %was.helped
  %patience = select i1 %expects.help, i64 $patience, i64 0
  %own = call i64 @take_range(ptr %pool, i64 0, i64 %base, i64 %tasks, ptr %scratch)
  br label %await
await:
  %spins = phi i64 [0, %work], [%spun, %idle], [%spun, %spin], [%spun, %yield]
  %mine = phi i64 [%own, %work], [%more, %idle], [%mine, %spin], [%mine, %yield]
  %theirs = call i64 @sum_tallies(ptr %pool, i64 %base)
  %total = add i64 %mine, %theirs
  %finished = icmp eq i64 %total, %tasks
  br i1 %finished, label %release, label %wait
wait:
  %spun = add i64 %spins, 1
  %is.due = icmp eq i64 %spins, %patience
  br i1 %is.due, label %idle, label %spin
idle:
  %stolen = call i64 @steal(ptr %pool, i64 0, i64 %base, i64 %tasks, ptr %scratch)
  %more = add i64 %mine, %stolen
  br label %await
spin:
  call void @relax()
  %stays = icmp slt i64 %spun, $spins
  br i1 %stays, label %await, label %yield
yield:
  call i32 @sched_yield()
  br label %await
release:
  store i64 %theirs, ptr %helped.at
  store atomic i64 0, ptr %busy release, align 8
  br label %done
done:
  ret void
}
