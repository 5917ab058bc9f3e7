"""A patch on its way into the stack."""

from functools import cached_property

import msgspec

from patchstack.stack import mail


class Incoming(msgspec.Struct, dict=True, eq=False):
    """`name` is the file name that it would like, and `where` says in messages where it came from.

    `text` is the patch in the stored form, whose diff needs patch's -p`strip`.
    `above` and `beside` are the comments of its line in a quilt series.
    `pull` is the number of the pull request that it is part of, and `head` that one's last commit if it is still open.
    """

    name: str
    where: str
    text: bytes
    strip: int = 1
    above: list[str] = []
    beside: str = ""
    from_git: bool = False
    pull: int | None = None
    head: str = ""

    @cached_property
    def mail(self) -> mail.Mail:
        return mail.parse(self.text, self.where, self.strip)
