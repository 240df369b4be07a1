; A thread pool that shares out the tasks of launches. Each caller has a slot, for one job at a time.
; sharing.ll says how the workers divide themselves when there are several callers.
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

; A job is its end, base, kernel, arguments, cancel flag and direction. That of slot 0 is followed
; by the *guests*, a bit for each other slot that is taken, so a worker watches one line for both.
%job = type { i64, i64, ptr, ptr, ptr, i64, i64, [9 x i64] }
; Each thread has a cursor, for the tasks taken from its range, and a tally of those that it has done.
%thread = type { [16 x i64], [16 x i64] }
; A slot is its job, the thread count, whether it is taken (for slot 0), whether the last job had
; help, and the threads. What different threads write is 128 bytes apart.
%slot = type { %job, [16 x i64], i64, [15 x i64], [0 x %thread] }
; A wait queue is its count of sleepers and its condition variable.
%queue = type { [16 x i64], [16 x i64] }
; A pool is its mutex, the queues of workers that wait for a job and for a core, and the slots.
%pool = type { [16 x i64], [2 x %queue], %slot }
; A caller is its pool, and its slot and that slot's bit once it has one.
%caller = type { ptr, ptr, i64 }

@never = internal constant i64 0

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
entry:
  %for.job = getelementptr %pool, ptr %pool, i64 0, i32 1, i64 0, i32 1
  %for.core = getelementptr %pool, ptr %pool, i64 0, i32 1, i64 1, i32 1
  call i32 @pthread_mutex_init(ptr %pool, ptr null)
  call i32 @pthread_cond_init(ptr %for.job, ptr null)
  call i32 @pthread_cond_init(ptr %for.core, ptr null)
  %first = getelementptr %pool, ptr %pool, i64 0, i32 2
  br label %next
next:
  %slot = phi ptr [%first, %entry], [%after, %next]
  %number = phi i64 [0, %entry], [%following, %next]
  %threads.at = getelementptr %slot, ptr %slot, i64 0, i32 1
  store i64 %threads, ptr %threads.at
  %after = getelementptr %slot, ptr %slot, i64 0, i32 4, i64 %threads
  %following = add i64 %number, 1
  %more = icmp slt i64 %following, $slots
  br i1 %more, label %next, label %done
done:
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
; While the word at `recall` is not zero, it returns after one task.
define internal i64 @take_range(ptr %slot, i64 %range, i64 %base, i64 %tasks, ptr %recall, ptr %scratch) nounwind {
entry:
  %threads.at = getelementptr %slot, ptr %slot, i64 0, i32 1
  %threads = load i64, ptr %threads.at
  %following = add i64 %range, 1
  %start = call i64 @range_start(i64 %range, i64 %tasks, i64 %threads)
  %stop = call i64 @range_start(i64 %following, i64 %tasks, i64 %threads)
  %length = sub i64 %stop, %start
  %cursor = getelementptr %slot, ptr %slot, i64 0, i32 4, i64 %range, i32 0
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
  %cancel.at = getelementptr %job, ptr %slot, i64 0, i32 4
  %cancel = load ptr, ptr %cancel.at
  %flag = load atomic i64, ptr %cancel monotonic, align 8
  %wanted = icmp eq i64 %flag, 0
  br i1 %wanted, label %run, label %look
run:
  %kernel.at = getelementptr %job, ptr %slot, i64 0, i32 2
  %kernel = load ptr, ptr %kernel.at
  %arguments.at = getelementptr %job, ptr %slot, i64 0, i32 3
  %arguments = load ptr, ptr %arguments.at
  %backwards.at = getelementptr %job, ptr %slot, i64 0, i32 5
  %backwards = load i64, ptr %backwards.at
  %is.backwards = trunc i64 %backwards to i1
  %rising = add i64 %start, %taken
  %below = xor i64 %taken, -1
  %falling = add i64 %stop, %below
  %task = select i1 %is.backwards, i64 %falling, i64 %rising
  call void %kernel(ptr %arguments, i64 %task, ptr %scratch)
  %recalled = load atomic i64, ptr %recall monotonic, align 8
  %stays = icmp eq i64 %recalled, 0
  br i1 %stays, label %look, label %leave
leave:
  ret i64 %more
done:
  ret i64 %count
}

; Does what is left of every range but `home`, and gives how many tasks that was.
define internal i64 @steal(ptr %slot, i64 %home, i64 %base, i64 %tasks, ptr %recall, ptr %scratch) nounwind {
entry:
  %threads.at = getelementptr %slot, ptr %slot, i64 0, i32 1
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
  %taken = call i64 @take_range(ptr %slot, i64 %range, i64 %base, i64 %tasks, ptr %recall, ptr %scratch)
  %more = add i64 %count, %taken
  %recalled = load atomic i64, ptr %recall monotonic, align 8
  %is.recalled = icmp ne i64 %recalled, 0
  %has.worked = icmp ne i64 %more, 0
  %leaves = and i1 %is.recalled, %has.worked
  br i1 %leaves, label %leave, label %next
leave:
  ret i64 %more
done:
  ret i64 %count
}

; A worker's part in the job that ends at `end`: its own range, or with `steals` and nothing left of
; that, the others. It adds the tasks to its tally, and says whether there were any.
define internal i1 @help(ptr %slot, i64 %end, i64 %home, i1 %steals, ptr %recall, ptr %scratch) nounwind {
entry:
  ; A base that is not below the end belongs to a later job, so this one is over.
  %base.at = getelementptr %job, ptr %slot, i64 0, i32 1
  %base = load atomic i64, ptr %base.at monotonic, align 8
  %tasks = sub i64 %end, %base
  %is.open = icmp sgt i64 %tasks, 0
  br i1 %is.open, label %own, label %idle
own:
  %done = call i64 @take_range(ptr %slot, i64 %home, i64 %base, i64 %tasks, ptr %recall, ptr %scratch)
  %any.done = icmp ne i64 %done, 0
  br i1 %any.done, label %report, label %consider
consider:
  br i1 %steals, label %others, label %idle
others:
  %stolen = call i64 @steal(ptr %slot, i64 %home, i64 %base, i64 %tasks, ptr %recall, ptr %scratch)
  %any.stolen = icmp ne i64 %stolen, 0
  br i1 %any.stolen, label %report, label %idle
report:
  %count = phi i64 [%done, %own], [%stolen, %others]
  %tally.at = getelementptr %slot, ptr %slot, i64 0, i32 4, i64 %home, i32 1
  %tally = load atomic i64, ptr %tally.at monotonic, align 8
  %current = call i64 @llvm.smax.i64(i64 %tally, i64 %base)
  %all = add i64 %current, %count
  store atomic i64 %all, ptr %tally.at release, align 8
  ret i1 true
idle:
  ret i1 false
}

; Serves slot 0 while there are no guests. It spins for a moment after each job, since launches come
; in bursts, and then sleeps.
define internal ptr @worker(ptr %scratch) nounwind {
entry:
  %pool = load ptr, ptr %scratch
  %home.at = getelementptr i64, ptr %scratch, i64 1
  %home = load i64, ptr %home.at
  %slot = getelementptr %pool, ptr %pool, i64 0, i32 2
  %guests.at = getelementptr %job, ptr %slot, i64 0, i32 6
  br label %start
start:
  %seen = phi i64 [0, %entry], [0, %share], [%seen, %retire], [%end, %join]
  br label %watch
watch:
  %spins = phi i64 [0, %start], [%spun, %linger], [%spun, %idle]
  %guests = load atomic i64, ptr %guests.at monotonic, align 8
  %is.alone = icmp eq i64 %guests, 0
  br i1 %is.alone, label %look, label %share
share:
  call void @share(ptr %pool, i64 %home, ptr %scratch)
  br label %start
look:
  %end = load atomic i64, ptr %slot acquire, align 8
  %news = icmp ne i64 %end, %seen
  br i1 %news, label %join, label %spin
join:
  call i1 @help(ptr %slot, i64 %end, i64 %home, i1 false, ptr %guests.at, ptr %scratch)
  br label %start
spin:
  call void @relax()
  %spun = add i64 %spins, 1
  %is.due = icmp eq i64 %spins, $patience
  br i1 %is.due, label %idle, label %linger
idle:
  call i1 @help(ptr %slot, i64 %seen, i64 %home, i1 true, ptr %guests.at, ptr %scratch)
  br label %watch
linger:
  %stays = icmp slt i64 %spun, $spins
  br i1 %stays, label %watch, label %retire
retire:
  call void @sleep_in(ptr %pool, i64 0, i64 %seen)
  br label %start
}

; How many tasks the workers have finished of the job that starts at `base`.
define internal i64 @sum_tallies(ptr %slot, i64 %base) nounwind {
entry:
  %threads.at = getelementptr %slot, ptr %slot, i64 0, i32 1
  %threads = load i64, ptr %threads.at
  br label %next
next:
  %thread = phi i64 [1, %entry], [%following, %next]
  %sum = phi i64 [0, %entry], [%more, %next]
  %tally.at = getelementptr %slot, ptr %slot, i64 0, i32 4, i64 %thread, i32 1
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

; Runs all of a launch's tasks. A caller that has no pool, or finds no free slot, does them alone.
define internal void @launch(ptr %caller, ptr %kernel, ptr %arguments, i64 %tasks, ptr %cancel, ptr %scratch) nounwind {
entry:
  %pool = load ptr, ptr %caller
  %several = icmp sgt i64 %tasks, 1
  %pooled = icmp ne ptr %pool, null
  %share = and i1 %several, %pooled
  br i1 %share, label %reserve, label %alone
reserve:
  %slot = call ptr @enter(ptr %caller)
  %has.slot = icmp ne ptr %slot, null
  br i1 %has.slot, label %publish, label %alone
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
  %base = load atomic i64, ptr %slot monotonic, align 8
  %backwards.at = getelementptr %job, ptr %slot, i64 0, i32 5
  %was = load i64, ptr %backwards.at
  %backwards = xor i64 %was, 1
  store i64 %backwards, ptr %backwards.at
  %kernel.at = getelementptr %job, ptr %slot, i64 0, i32 2
  store ptr %kernel, ptr %kernel.at
  %arguments.at = getelementptr %job, ptr %slot, i64 0, i32 3
  store ptr %arguments, ptr %arguments.at
  %cancel.at = getelementptr %job, ptr %slot, i64 0, i32 4
  store ptr %cancel, ptr %cancel.at
  %base.at = getelementptr %job, ptr %slot, i64 0, i32 1
  store atomic i64 %base, ptr %base.at monotonic, align 8
  %end = add i64 %base, %tasks
  store atomic i64 %end, ptr %slot seq_cst, align 8
  %are.awake = call i1 @wake(ptr %pool, i64 0)
  br label %work
work:
  ; It does not wait to steal from workers that are asleep, shared, or missed the last job.
  %guests.at = getelementptr %pool, ptr %pool, i64 0, i32 2, i32 0, i32 6
  %guests = load atomic i64, ptr %guests.at monotonic, align 8
  %is.alone = icmp eq i64 %guests, 0
  %helped.at = getelementptr %slot, ptr %slot, i64 0, i32 3
  %helped = load i64, ptr %helped.at
  %was.helped = icmp ne i64 %helped, 0
  %are.ready = and i1 %are.awake, %is.alone
  %expects.help = and i1 %are.ready, %was.helped
  %patience = select i1 %expects.help, i64 $patience, i64 0
  %own = call i64 @take_range(ptr %slot, i64 0, i64 %base, i64 %tasks, ptr @never, ptr %scratch)
  br label %await
await:
  %spins = phi i64 [0, %work], [%spun, %idle], [%spun, %spin], [%spun, %yield]
  %mine = phi i64 [%own, %work], [%more, %idle], [%mine, %spin], [%mine, %yield]
  %theirs = call i64 @sum_tallies(ptr %slot, i64 %base)
  %total = add i64 %mine, %theirs
  %finished = icmp eq i64 %total, %tasks
  br i1 %finished, label %release, label %wait
wait:
  %spun = add i64 %spins, 1
  %is.due = icmp eq i64 %spins, %patience
  br i1 %is.due, label %idle, label %spin
idle:
  %stolen = call i64 @steal(ptr %slot, i64 0, i64 %base, i64 %tasks, ptr @never, ptr %scratch)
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
  br label %done
done:
  ret void
}
