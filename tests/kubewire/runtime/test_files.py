import os

from kubewire.runtime.files import file_in_memory


def test_a_python_without_memfd_create_still_keeps_a_key_off_the_disk(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with os.fdopen(file_in_memory("key"), "wb") as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}").startswith("/memfd:key")
        assert not os.get_inheritable(file.fileno())
