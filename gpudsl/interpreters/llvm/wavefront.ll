; Runs a queue of launches as a wavefront, so that a block stays in the cache through all of them.
;
; Each launch is a *stage*, whose tasks are consecutive blocks of the data. Block `b` of a stage
; depends only on blocks `b - 1` to `b + 1` of the earlier ones. So stage `s` can do block `d - s`
; at step `d`. Each thread takes one part of the blocks, and shrinks it by a block at each inner end
; for each stage. A second launch then fills the triangles between the parts (split tiling).
;
; The queue has a record for each stage: its kernel, its task count, the block of its first task,
; the cancel flag's address, and its arguments.

; The arguments of a sweep: the queue, the words in a record, the stages, the blocks and the parts.
%sweep = type { ptr, i64, i64, i64, i64 }

; For each step in [from, to), runs the blocks of stage `s` in [low + s * rise, high - s * fall).
define internal void @run_steps(ptr %sweep, i64 %from, i64 %to, i64 %low, i64 %rise, i64 %high, i64 %fall, ptr %scratch) nounwind {
entry:
  %queue = load ptr, ptr %sweep
  %words.at = getelementptr %sweep, ptr %sweep, i64 0, i32 1
  %words = load i64, ptr %words.at
  %stages.at = getelementptr %sweep, ptr %sweep, i64 0, i32 2
  %stages = load i64, ptr %stages.at
  %cancel.at = getelementptr i64, ptr %queue, i64 3
  %cancel = load ptr, ptr %cancel.at
  br label %step
step:
  %d = phi i64 [%from, %entry], [%d.next, %advance]
  %d.next = add i64 %d, 1
  %flag = load atomic i64, ptr %cancel monotonic, align 8
  %wanted = icmp eq i64 %flag, 0
  %remains = icmp slt i64 %d, %to
  %go = and i1 %wanted, %remains
  br i1 %go, label %stage, label %done
stage:
  %s = phi i64 [0, %step], [%s.next, %advance]
  %record = phi ptr [%queue, %step], [%record.next, %advance]
  %block = sub i64 %d, %s
  %risen = mul i64 %s, %rise
  %least = add i64 %low, %risen
  %fallen = mul i64 %s, %fall
  %limit = sub i64 %high, %fallen
  %above = icmp sge i64 %block, %least
  %below = icmp slt i64 %block, %limit
  %inside = and i1 %above, %below
  %tasks.at = getelementptr i64, ptr %record, i64 1
  %tasks = load i64, ptr %tasks.at
  %first.at = getelementptr i64, ptr %record, i64 2
  %first = load i64, ptr %first.at
  %task = sub i64 %block, %first
  %exists = icmp ult i64 %task, %tasks
  %runs = and i1 %inside, %exists
  br i1 %runs, label %run, label %advance
run:
  %kernel = load ptr, ptr %record
  %arguments = getelementptr i64, ptr %record, i64 4
  call void %kernel(ptr %arguments, i64 %task, ptr %scratch)
  br label %advance
advance:
  %s.next = add i64 %s, 1
  %record.next = getelementptr i64, ptr %record, i64 %words
  %more = icmp slt i64 %s.next, %stages
  br i1 %more, label %stage, label %step
done:
  ret void
}

define internal i64 @part_start(ptr %sweep, i64 %part) nounwind {
  %blocks.at = getelementptr %sweep, ptr %sweep, i64 0, i32 3
  %blocks = load i64, ptr %blocks.at
  %parts.at = getelementptr %sweep, ptr %sweep, i64 0, i32 4
  %parts = load i64, ptr %parts.at
  %scaled = mul i64 %blocks, %part
  %start = udiv i64 %scaled, %parts
  ret i64 %start
}

define internal void @trapezoid(ptr %sweep, i64 %part, ptr %scratch) nounwind {
  %stages.at = getelementptr %sweep, ptr %sweep, i64 0, i32 2
  %stages = load i64, ptr %stages.at
  %parts.at = getelementptr %sweep, ptr %sweep, i64 0, i32 4
  %parts = load i64, ptr %parts.at
  %following = add i64 %part, 1
  %low = call i64 @part_start(ptr %sweep, i64 %part)
  %high = call i64 @part_start(ptr %sweep, i64 %following)
  %has.left = icmp ne i64 %part, 0
  %rise = zext i1 %has.left to i64
  %has.right = icmp ne i64 %following, %parts
  %fall = zext i1 %has.right to i64
  %to = add i64 %high, %stages
  call void @run_steps(ptr %sweep, i64 %low, i64 %to, i64 %low, i64 %rise, i64 %high, i64 %fall, ptr %scratch)
  ret void
}

define internal void @triangle(ptr %sweep, i64 %part, ptr %scratch) nounwind {
  %stages.at = getelementptr %sweep, ptr %sweep, i64 0, i32 2
  %stages = load i64, ptr %stages.at
  %following = add i64 %part, 1
  %apex = call i64 @part_start(ptr %sweep, i64 %following)
  %width = shl i64 %stages, 1
  %to = add i64 %apex, %width
  call void @run_steps(ptr %sweep, i64 %apex, i64 %to, i64 %apex, i64 -1, i64 %apex, i64 -1, ptr %scratch)
  ret void
}

define internal void @run_wavefront(ptr %caller, ptr %queue, i64 %words, i64 %stages, i64 %blocks, i64 %parts, ptr %cancel, ptr %scratch) nounwind {
  %sweep = alloca %sweep
  %1 = insertvalue %sweep poison, ptr %queue, 0
  %2 = insertvalue %sweep %1, i64 %words, 1
  %3 = insertvalue %sweep %2, i64 %stages, 2
  %4 = insertvalue %sweep %3, i64 %blocks, 3
  %5 = insertvalue %sweep %4, i64 %parts, 4
  store %sweep %5, ptr %sweep
  call void @launch(ptr %caller, ptr @trapezoid, ptr %sweep, i64 %parts, ptr %cancel, ptr %scratch)
  %gaps = sub i64 %parts, 1
  call void @launch(ptr %caller, ptr @triangle, ptr %sweep, i64 %gaps, ptr %cancel, ptr %scratch)
  ret void
}
