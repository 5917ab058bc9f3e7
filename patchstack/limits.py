"""Sizes past which input is refused. All are far above real use; docs/reference/limits.md lists them."""

MIB = 1024 * 1024

PATCH_BYTES = 64 * MIB
STACK_BYTES = 1024 * MIB
PATCHES = 20_000
DOWNLOAD_BYTES = 1024 * MIB
UNPACKED_BYTES = 2048 * MIB
ARCHIVE_MEMBERS = 200_000
