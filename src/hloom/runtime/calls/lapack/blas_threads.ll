; Keeps OpenBLAS to the calling thread while any table wants that. Its setting is the whole process's, so the
; first caller saves it and the last restores it.

@blas.lock = internal global i32 0
@blas.callers = internal global i64 0
@blas.saved = internal global i32 0

; `change` is 1 before the calls and -1 after them.
define internal void @hold_blas(ptr %table, i64 %change) nounwind {
entry:
  %controls.at = getelementptr i64, ptr %table, i64 6
  %controls = load [2 x ptr], ptr %controls.at
  %get = extractvalue [2 x ptr] %controls, 0
  %set = extractvalue [2 x ptr] %controls, 1
  %unwanted = icmp eq ptr %set, null
  br i1 %unwanted, label %done, label %lock
lock:
  %held = atomicrmw xchg ptr @blas.lock, i32 1 acquire
  %free = icmp eq i32 %held, 0
  br i1 %free, label %count, label %lock
count:
  %before = load i64, ptr @blas.callers
  %after = add i64 %before, %change
  store i64 %after, ptr @blas.callers
  %first = icmp eq i64 %before, 0
  br i1 %first, label %save, label %other
save:
  %threads = call i32 %get()
  store i32 %threads, ptr @blas.saved
  call void %set(i32 1)
  br label %unlock
other:
  %last = icmp eq i64 %after, 0
  br i1 %last, label %restore, label %unlock
restore:
  %saved = load i32, ptr @blas.saved
  call void %set(i32 %saved)
  br label %unlock
unlock:
  store atomic i32 0, ptr @blas.lock release, align 4
  br label %done
done:
  ret void
}
