"""The derivatives of each kind of operation. Importing this package defines `torch.ops.flashpool`."""

from flashpool._torch.derivatives import batch_norm_pool, regions, segments, windows  # noqa: F401
