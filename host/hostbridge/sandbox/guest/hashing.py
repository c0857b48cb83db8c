"""What `hashlib` has only when CPython is built with OpenSSL, as the guest's is not."""

import hashlib
import operator


def pbkdf2_hmac(hash_name: str, password: bytes, salt: bytes, iterations: int, dklen: int | None = None) -> bytes:
    """The key derivation function PBKDF2 of RFC 8018, with HMAC as its pseudorandom function."""
    key, salt = bytes(memoryview(password)), bytes(memoryview(salt))
    inner, outer = hashlib.new(hash_name), hashlib.new(hash_name)
    size = inner.digest_size
    length = size if dklen is None else operator.index(dklen)
    if not size:
        raise ValueError(f"{hash_name} has no fixed length, which HMAC needs")
    if operator.index(iterations) < 1:
        raise ValueError("iteration value must be greater than 0.")
    if length < 1:
        raise ValueError("key length must be greater than 0.")
    if len(key) > inner.block_size:
        key = hashlib.new(hash_name, key).digest()
    key = key.ljust(inner.block_size, b"\0")
    # Hashing the padded key once halves the work of each iteration, which `hmac.digest` would repeat.
    inner.update(bytes(byte ^ 0x36 for byte in key))
    outer.update(bytes(byte ^ 0x5C for byte in key))

    def block(number: int) -> bytes:
        message, total = salt + number.to_bytes(4), 0
        for _ in range(iterations):
            first, second = inner.copy(), outer.copy()
            first.update(message)
            second.update(first.digest())
            message = second.digest()
            total ^= int.from_bytes(message)
        return total.to_bytes(size)

    return b"".join(block(at // size + 1) for at in range(0, length, size))[:length]


def _missing(name: str) -> object:
    why = ": it needs OpenSSL, which the sandbox's CPython was built without" if name == "scrypt" else ""
    raise AttributeError(f"module 'hashlib' has no attribute {name!r}{why}")


def install() -> None:
    vars(hashlib).update(pbkdf2_hmac=pbkdf2_hmac, __getattr__=_missing, __all__=(*hashlib.__all__, "pbkdf2_hmac"))
