"""Writes skills and handler files for the tests."""


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def front(name, description="Does a thing."):
    return f"---\nname: {name}\ndescription: {description}\n---\nThe long instructions.\n"
