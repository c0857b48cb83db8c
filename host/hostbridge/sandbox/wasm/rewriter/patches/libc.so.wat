;; Makes wasi-libc's files behave as POSIX says. `patching.py` explains the form.
;;
;; wasi-libc reads and writes a file through two streams. Each keeps a position of its own, and the reading one
;; stays closed once it has met the end. Here both go to the file itself, at the descriptor's one offset.
;;
;; A descriptor's entry is {file at 0, vtable at 4}, and only a file's vtable has `get_file`, at 20.
;; A file is {padding at 4, offset at 8, flags at 16}. The padding now counts its duplicates.
;; Of the flags, 1 is O_APPEND, and 0x100, which libc does not use, marks /dev/null.
;; expect pread: 28 02 04 28 02 14
;; expect file_seek_end: 37 03 08
;; expect file_fcntl_setfl: 36 02 10
;; expect file_get_write_stream: 29 03 08
(module
  ;; Null for a socket, a standard stream or a closed descriptor.
  (func $file_of (param $fd i32) (result i32) (local $entry i32)
    (local.set $entry (call $descriptor_table_get_ref (local.get $fd)))
    (if (local.get $entry) (then
      (if (i32.load offset=20 (i32.load offset=4 (local.get $entry))) (then
        (return (i32.load (local.get $entry)))))))
    (i32.const 0))

  (func $has_flag (param $file i32) (param $flag i32) (result i32)
    (i32.and (i32.load offset=16 (local.get $file)) (local.get $flag)))

  (func $advance (param $file i32) (param $count i32) (result i32)
    (if (i32.gt_s (local.get $count) (i32.const 0)) (then
      (i64.store offset=8 (local.get $file)
        (i64.add (i64.load offset=8 (local.get $file)) (i64.extend_i32_u (local.get $count))))))
    (local.get $count))

  ;; All of a read or a write, in pieces of 64 KiB, which is the most that wasmtime reads at once.
  (func $transfer (param $fd i32) (param $buffer i32) (param $size i32) (param $at i64) (param $writing i32)
                  (result i32) (local $done i32) (local $piece i32)
    (loop $more
      (local.set $piece (i32.sub (local.get $size) (local.get $done)))
      (if (i32.gt_u (local.get $piece) (i32.const 0x10000)) (then (local.set $piece (i32.const 0x10000))))
      (local.set $piece
        (if (result i32) (local.get $writing)
          (then (call $original.pwrite (local.get $fd) (local.get $buffer) (local.get $piece) (local.get $at)))
          (else (call $original.pread (local.get $fd) (local.get $buffer) (local.get $piece) (local.get $at)))))
      (if (i32.lt_s (local.get $piece) (i32.const 0)) (then
        (return (select (local.get $done) (i32.const -1) (local.get $done)))))
      (local.set $done (i32.add (local.get $done) (local.get $piece)))
      (local.set $buffer (i32.add (local.get $buffer) (local.get $piece)))
      (local.set $at (i64.add (local.get $at) (i64.extend_i32_u (local.get $piece))))
      (br_if $more
        (i32.and (i32.eq (local.get $piece) (i32.const 0x10000)) (i32.lt_u (local.get $done) (local.get $size)))))
    (local.get $done))

  (func $pread (param $fd i32) (param $buffer i32) (param $size i32) (param $at i64) (result i32)
    (call $transfer (local.get $fd) (local.get $buffer) (local.get $size) (local.get $at) (i32.const 0)))

  (func $pwrite (param $fd i32) (param $buffer i32) (param $size i32) (param $at i64) (result i32)
    (call $transfer (local.get $fd) (local.get $buffer) (local.get $size) (local.get $at) (i32.const 1)))

  ;; `pread` copies and frees the list of bytes even after an error, when nothing has set it.
  (func $filesystem_method_descriptor_read
        (param $handle i32) (param $size i64) (param $at i64) (param $list i32) (param $error i32) (result i32)
    (i64.store (local.get $list) (i64.const 0))
    (call $original.filesystem_method_descriptor_read
      (local.get $handle) (local.get $size) (local.get $at) (local.get $list) (local.get $error)))

  (func $read (param $fd i32) (param $buffer i32) (param $size i32) (result i32) (local $file i32)
    (if (i32.eqz (local.tee $file (call $file_of (local.get $fd)))) (then
      (return (call $original.read (local.get $fd) (local.get $buffer) (local.get $size)))))
    (call $advance (local.get $file)
      (call $pread (local.get $fd) (local.get $buffer) (local.get $size) (i64.load offset=8 (local.get $file)))))

  (func $write (param $fd i32) (param $buffer i32) (param $size i32) (result i32) (local $file i32) (local $was i64)
    (if (i32.eqz (local.tee $file (call $file_of (local.get $fd)))) (then
      (return (call $original.write (local.get $fd) (local.get $buffer) (local.get $size)))))
    (if (call $has_flag (local.get $file) (i32.const 0x100)) (then (return (local.get $size))))
    (local.set $was (i64.load offset=8 (local.get $file)))
    (if (call $has_flag (local.get $file) (i32.const 1)) (then
      (if (call $file_seek_end (local.get $file)) (then (return (i32.const -1))))))
    (local.set $size
      (call $pwrite (local.get $fd) (local.get $buffer) (local.get $size) (i64.load offset=8 (local.get $file))))
    (if (i32.le_s (local.get $size) (i32.const 0)) (then (i64.store offset=8 (local.get $file) (local.get $was))))
    (call $advance (local.get $file) (local.get $size)))

  ;; The original goes to the end first under O_APPEND, and a failed seek from the end leaves it there.
  (func $file_seek (param $file i32) (param $to i64) (param $whence i32) (result i64) (local $flags i32) (local $was i64)
    (local.set $was (i64.load offset=8 (local.get $file)))
    (local.set $flags (i32.load offset=16 (local.get $file)))
    (i32.store offset=16 (local.get $file) (i32.const 0))
    (local.set $to (call $original.file_seek (local.get $file) (local.get $to) (local.get $whence)))
    (i32.store offset=16 (local.get $file) (local.get $flags))
    (if (i64.lt_s (local.get $to) (i64.const 0)) (then (i64.store offset=8 (local.get $file) (local.get $was))))
    (local.get $to))

  ;; /dev/null is an empty file in the read-only root, so it is opened O_RDONLY, and `write` drops what it is given.
  (func $open (param $path i32) (param $flags i32) (param $rest i32) (result i32) (local $fd i32)
    (block $another
      (br_if $another (i32.ne (call $strlen (local.get $path)) (i32.const 9)))
      (br_if $another (i64.ne (i64.load (local.get $path)) (i64.const 0x6c756e2f7665642f)))  ;; "/dev/nul"
      (br_if $another (i32.ne (i32.load8_u offset=8 (local.get $path)) (i32.const 0x6c)))  ;; "l"
      (local.set $fd (call $original.open (local.get $path) (i32.const 0x4000000) (local.get $rest)))
      (if (i32.ge_s (local.get $fd) (i32.const 0)) (then
        (i32.store offset=16 (call $file_of (local.get $fd)) (i32.const 0x100))))
      (return (local.get $fd)))
    (call $original.open (local.get $path) (local.get $flags) (local.get $rest)))

  (func $fcntl (param $fd i32) (param $command i32) (param $rest i32) (result i32) (local $file i32)
    (if (local.tee $file (call $file_of (local.get $fd))) (then
      (if (i32.eq (local.get $command) (i32.const 5)) (then  ;; F_DUPFD
        (i32.store offset=4 (local.get $file) (i32.add (i32.load offset=4 (local.get $file)) (i32.const 1)))
        (return (call $descriptor_table_insert (call $descriptor_table_get_ref (local.get $fd))))))
      ;; A record lock keeps out other processes only, and a guest's files have no other.
      (if (i32.eq (local.get $command) (i32.const 12)) (then  ;; F_GETLK finds F_UNLCK
        (i32.store16 (i32.load (local.get $rest)) (i32.const 2))
        (return (i32.const 0))))
      (if (i32.eq (local.get $command) (i32.const 13)) (then (return (i32.const 0))))))  ;; F_SETLK
    (call $original.fcntl (local.get $fd) (local.get $command) (local.get $rest)))

  (func $file_free (param $file i32)
    (if (i32.load offset=4 (local.get $file))
      (then (i32.store offset=4 (local.get $file) (i32.sub (i32.load offset=4 (local.get $file)) (i32.const 1))))
      (else (call $original.file_free (local.get $file)))))

  ;; Every guest's clock starts at zero. $clock points to `clocks.MONOTONIC`: what to add to it, and the latest reading.
  (func $monotonic_clock_now (result i64) (local $numbers i32)
    (local.set $numbers (i32.load (i32.const $clock)))
    (i64.store offset=8 (local.get $numbers) (i64.add (call $original.monotonic_clock_now) (i64.load (local.get $numbers))))
    (i64.load offset=8 (local.get $numbers)))
)
