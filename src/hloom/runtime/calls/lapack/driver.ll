; Runs a table of Fortran-style calls over a batch.

declare ptr @malloc(i64)
declare void @free(ptr)

; Runs one step, and returns the next, or null if a guard said to stop.
define internal ptr @run_step(ptr %step, ptr %bases, i64 %matrix) nounwind {
entry:
  %arguments = alloca [$max_arguments x ptr]
  %head = load { ptr, i64, i64 }, ptr %step
  %function = extractvalue { ptr, i64, i64 } %head, 0
  %guard = extractvalue { ptr, i64, i64 } %head, 1
  %count = extractvalue { ptr, i64, i64 } %head, 2
  br label %argument
argument:
  %i = phi i64 [0, %entry], [%row, %argument]
  %row = add i64 %i, 1
  %row.at = getelementptr [3 x i64], ptr %step, i64 %row
  %words = load [3 x i64], ptr %row.at
  %which = extractvalue [3 x i64] %words, 0
  %offset = extractvalue [3 x i64] %words, 1
  %stride = extractvalue [3 x i64] %words, 2
  %base.at = getelementptr i64, ptr %bases, i64 %which
  %base = load i64, ptr %base.at
  %skipped = mul i64 %stride, %matrix
  %first = add i64 %base, %offset
  %address = add i64 %first, %skipped
  %argument.at = getelementptr i64, ptr %arguments, i64 %i
  store i64 %address, ptr %argument.at
  %more = icmp slt i64 %row, %count
  br i1 %more, label %argument, label %call
call:  ; both C calling conventions let a callee ignore surplus arguments, and a caller the result
  %all = load volatile [$max_arguments x ptr], ptr %arguments
  $unpack
  %verdict = call i32 %function($arguments)
  %following = getelementptr [3 x i64], ptr %row.at, i64 1
  %guards = icmp ne i64 %guard, 0
  %refused = icmp eq i32 %verdict, 0
  %stop = select i1 %guards, i1 %refused, i1 false
  %next = select i1 %stop, ptr null, ptr %following
  ret ptr %next
}

define i32 @run_table(ptr %table, ptr %operands, ptr %results) nounwind {
entry:
  %call = alloca [3 x ptr]
  %job = alloca { ptr, ptr, i32 }
  %call.0 = insertvalue [3 x ptr] poison, ptr %table, 0
  %call.1 = insertvalue [3 x ptr] %call.0, ptr %operands, 1
  %call.2 = insertvalue [3 x ptr] %call.1, ptr %results, 2
  store [3 x ptr] %call.2, ptr %call
  call void @hold_blas(ptr %table, i64 1)
  %tasks.at = getelementptr i64, ptr %table, i64 4
  %tasks = load i64, ptr %tasks.at
  %several = icmp sgt i64 %tasks, 1
  br i1 %several, label %together, label %alone
alone:
  %own = call i32 @run_task(ptr %call, i64 0)
  br label %done
together:
  %share.at = getelementptr ptr, ptr %table, i64 5
  %share = load ptr, ptr %share.at
  %job.1 = insertvalue { ptr, ptr, i32 } { ptr @run_task, ptr null, i32 0 }, ptr %call, 1
  store { ptr, ptr, i32 } %job.1, ptr %job
  call void %share(ptr %job, i64 %tasks)
  %status.at = getelementptr { ptr, ptr, i32 }, ptr %job, i32 0, i32 2
  %status = load i32, ptr %status.at
  br label %done
done:
  %outcome = phi i32 [%own, %alone], [%status, %together]
  call void @hold_blas(ptr %table, i64 -1)
  ret i32 %outcome
}

define internal i32 @run_task(ptr %call, i64 %task) nounwind {
entry:
  %stack = alloca [$stack_bytes x i8], align 64
  %given = load [3 x ptr], ptr %call
  %table = extractvalue [3 x ptr] %given, 0
  %operands = extractvalue [3 x ptr] %given, 1
  %results = extractvalue [3 x ptr] %given, 2
  %head = load [6 x i64], ptr %table
  %batch = extractvalue [6 x i64] %head, 0
  %scratch_bytes = extractvalue [6 x i64] %head, 1
  %operand_count = extractvalue [6 x i64] %head, 2
  %result_count = extractvalue [6 x i64] %head, 3
  %tasks = extractvalue [6 x i64] %head, 4
  %before = mul i64 %batch, %task
  %through = add i64 %before, %batch
  %first = udiv i64 %before, %tasks
  %last = udiv i64 %through, %tasks
  %steps = getelementptr [8 x i64], ptr %table, i64 1
  %bases = alloca [$max_arguments x ptr]
  %small = icmp ule i64 %scratch_bytes, $stack_bytes
  br i1 %small, label %start, label %allocate
allocate:
  %padded = add i64 %scratch_bytes, 64
  %block = call ptr @malloc(i64 %padded)
  %inside = getelementptr i8, ptr %block, i64 63
  %aligned = call ptr @llvm.ptrmask.p0.i64(ptr %inside, i64 -64)
  %failed = icmp eq ptr %block, null
  br i1 %failed, label %fail, label %start
fail:
  ret i32 $OUT_OF_MEMORY
start:
  %scratch = phi ptr [%stack, %entry], [%aligned, %allocate]
  %owned = phi ptr [null, %entry], [%block, %allocate]
  %scratch.at = getelementptr ptr, ptr %bases, i64 $SCRATCH
  %operands.at = getelementptr ptr, ptr %bases, i64 $FIRST_BUFFER
  %results.at = getelementptr ptr, ptr %operands.at, i64 %operand_count
  %operand_bytes = shl i64 %operand_count, 3
  %result_bytes = shl i64 %result_count, 3
  store ptr null, ptr %bases
  store ptr %scratch, ptr %scratch.at
  call void @llvm.memcpy.p0.p0.i64(ptr %operands.at, ptr %operands, i64 %operand_bytes, i1 false)
  call void @llvm.memcpy.p0.p0.i64(ptr %results.at, ptr %results, i64 %result_bytes, i1 false)
  br label %test
test:
  %matrix = phi i64 [%first, %start], [%matrix.next, %advance]
  %more = icmp slt i64 %matrix, %last
  br i1 %more, label %run, label %done
run:
  %step = phi ptr [%steps, %test], [%next, %look]
  %next = call ptr @run_step(ptr %step, ptr %bases, i64 %matrix)
  %stopped = icmp eq ptr %next, null
  br i1 %stopped, label %advance, label %look
look:
  %function = load ptr, ptr %next
  %end = icmp eq ptr %function, null
  br i1 %end, label %advance, label %run
advance:
  %matrix.next = add i64 %matrix, 1
  br label %test
done:
  call void @free(ptr %owned)
  ret i32 0
}

define void @copy(ptr %to, ptr %from, i64 %bytes) nounwind {
  %aliased = icmp eq ptr %to, %from
  br i1 %aliased, label %done, label %move
move:
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %bytes, i1 false)
  br label %done
done:
  ret void
}
