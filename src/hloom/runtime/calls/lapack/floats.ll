; The steps that LAPACK lacks, for one float type.

; A guard, for routines that print or never return when given a NaN or an infinity.
define i32 @finite_$name(ptr %values, i64 %count, ptr %info) nounwind {
entry:
  br label %test
test:
  %i = phi i64 [0, %entry], [%next, %look]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %look, label %accept
look:
  %at = getelementptr $T, ptr %values, i64 %i
  %value = load $T, ptr %at
  %zero = fsub $T %value, %value
  %finite = fcmp oeq $T %zero, 0.0
  %next = add i64 %i, 1
  br i1 %finite, label %test, label %refuse
refuse:
  store i32 -4, ptr %info
  ret i32 0
accept:
  ret i32 1
}

; Where the diagonal has its first NaN, or else `count`. `parts` and `column` are counts of floats.
define internal i64 @nan_pivot_$name(ptr %a, i64 %column, i64 %count, i64 %parts) nounwind {
entry:
  %stride = add i64 %column, %parts
  %last = sub i64 %parts, 1
  br label %test
test:
  %j = phi i64 [0, %entry], [%next, %look]
  %more = icmp slt i64 %j, %count
  br i1 %more, label %look, label %done
look:
  %index = mul i64 %j, %stride
  %re.at = getelementptr $T, ptr %a, i64 %index
  %im.at = getelementptr $T, ptr %re.at, i64 %last
  %re = load $T, ptr %re.at
  %im = load $T, ptr %im.at
  %nan = fcmp uno $T %re, %im
  %next = add i64 %j, 1
  br i1 %nan, label %done, label %test
done:
  ret i64 %j
}

; The reference potrf fails at a pivot that is NaN, and OpenBLAS's does not.
define void @fail_at_nan_$name(ptr %a, i64 %n, i64 %parts, ptr %info) nounwind {
  %column = mul i64 %n, %parts
  %j = call i64 @nan_pivot_$name(ptr %a, i64 %column, i64 %n, i64 %parts)
  %old = load i32, ptr %info
  %found = icmp slt i64 %j, %n
  %unnoticed = icmp eq i32 %old, 0
  %fails = and i1 %found, %unnoticed
  %narrow = trunc i64 %j to i32
  %order = add i32 %narrow, 1
  %new = select i1 %fails, i32 %order, i32 %old
  store i32 %new, ptr %info
  ret void
}

; OpenBLAS's getrf does not divide by a pivot that is NaN, which leaves plausible numbers below and after it.
define void @spread_nan_$name(ptr %a, i64 %m, i64 %n, i64 %parts) nounwind {
entry:
  %column = mul i64 %m, %parts
  %count = call i64 @llvm.smin.i64(i64 %m, i64 %n)
  %first = call i64 @nan_pivot_$name(ptr %a, i64 %column, i64 %count, i64 %parts)
  %row = add i64 %first, 1
  %top = mul i64 %row, %parts
  %any = icmp slt i64 %row, %m
  br i1 %any, label %columns, label %done
columns:
  %j = phi i64 [%first, %entry], [%j.next, %fill]
  %j.next = add i64 %j, 1
  %start = mul i64 %j, %column
  %more = icmp slt i64 %j, %n
  br i1 %more, label %fill, label %done
fill:
  %i = phi i64 [%top, %columns], [%i.next, %fill]
  %index = add i64 %start, %i
  %at = getelementptr $T, ptr %a, i64 %index
  store $T 0x7FF8000000000000, ptr %at
  %i.next = add i64 %i, 1
  %i.more = icmp slt i64 %i.next, %column
  br i1 %i.more, label %fill, label %columns
done:
  ret void
}

; Real geev packs a conjugate pair of eigenvectors as two columns: the real part, then the imaginary part of
; the one whose eigenvalue has a positive imaginary part. This makes them complex.
define void @unpack_$name(ptr %to, ptr %packed, ptr %imaginary, i64 %n) nounwind {
entry:
  %last = sub i64 %n, 1
  br label %columns
columns:
  %j = phi i64 [0, %entry], [%j.next, %row]
  %more = icmp slt i64 %j, %n
  br i1 %more, label %column, label %done
column:
  %w.at = getelementptr $T, ptr %imaginary, i64 %j
  %w = load $T, ptr %w.at
  %positive = fcmp ogt $T %w, 0.0
  %negative = fcmp olt $T %w, 0.0
  %paired = or i1 %positive, %negative
  %j.next = add i64 %j, 1
  %j.previous = sub i64 %j, 1
  %right = call i64 @llvm.smin.i64(i64 %j.next, i64 %last)
  %left = call i64 @llvm.smax.i64(i64 %j.previous, i64 0)
  %re.column = select i1 %negative, i64 %left, i64 %j
  %im.column = select i1 %positive, i64 %right, i64 %j
  %re.start = mul i64 %re.column, %n
  %im.start = mul i64 %im.column, %n
  %to.start = mul i64 %j, %n
  br label %row
row:
  %i = phi i64 [0, %column], [%i.next, %row]
  %re.index = add i64 %re.start, %i
  %im.index = add i64 %im.start, %i
  %to.index = add i64 %to.start, %i
  %re.from = getelementptr $T, ptr %packed, i64 %re.index
  %im.from = getelementptr $T, ptr %packed, i64 %im.index
  %re.to = getelementptr [2 x $T], ptr %to, i64 %to.index, i64 0
  %im.to = getelementptr [2 x $T], ptr %to, i64 %to.index, i64 1
  %re = load $T, ptr %re.from
  %stored = load $T, ptr %im.from
  %negated = fneg $T %stored
  %signed = select i1 %negative, $T %negated, $T %stored
  %im = select i1 %paired, $T %signed, $T 0.0
  store $T %re, ptr %re.to
  store $T %im, ptr %im.to
  %i.next = add i64 %i, 1
  %i.more = icmp slt i64 %i.next, %n
  br i1 %i.more, label %row, label %columns
done:
  ret void
}
