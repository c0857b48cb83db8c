;; Has CPython and its SQLite use what `libc.so.wat` adds to `fcntl`.
;; expect _Py_dup: 41 3a 36 02 00
(module
  ;; On WASI, SQLite locks a database with a folder beside it, which has one level: a writer shuts readers out.
  ;; Its POSIX locking keeps account of the connections in one process by itself.
  (func $dotlockIoFinderImpl (param $path i32) (param $file i32) (result i32)
    (call $posixIoFinderImpl (local.get $path) (local.get $file)))

  ;; The original only raises "Not supported", which stays the answer for what is not a file.
  (func $_Py_dup (param $fd i32) (result i32) (local $copy i32)
    (local.set $copy (call $fcntl (local.get $fd) (i32.const 5) (i32.const 0)))  ;; F_DUPFD
    (if (result i32) (i32.lt_s (local.get $copy) (i32.const 0))
      (then (call $original._Py_dup (local.get $fd)))
      (else (local.get $copy))))
)
