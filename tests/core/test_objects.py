"""What the scratch repository remembers is what git would give."""

import pytest

from patchstack.git import objects


@pytest.mark.parametrize("object_format", ["sha1", "sha256"])
def test_the_newest_remembered_texts_are_read_without_git(isolated, monkeypatch, object_format):
    monkeypatch.setattr(objects, "_REMEMBERED", 20)
    texts = [b"the oldest", b"\n\none\n\n", b"", b"no end", b"no end", b"\0\r\n"]
    with objects.scratch() as store:
        store.use_format(object_format)
        blobs = [store.write(text) for text in texts]
        for text in texts:
            store.remember(text)
        assert [store.read(blob) for blob in blobs] == texts
        monkeypatch.setattr(store, "_ask", None)
        assert [store.read(blob) for blob in blobs[1:]] == texts[1:]
        with pytest.raises(TypeError):
            store.read(blobs[0])
