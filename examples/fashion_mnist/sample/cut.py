"""Cuts the sample from the full Fashion-MNIST: `cut.py FOLDER`, where FOLDER holds its four gzipped files."""

import gzip
import math
import struct
import sys
from pathlib import Path

COUNTS: dict[str, int] = {"train": 3000, "t10k": 500}


def cut(source: Path, count: int) -> bytes:
    """Returns an IDX file with the first `count` items of `source`."""
    data = gzip.decompress(source.read_bytes())
    header_end = 4 + 4 * data[3]
    item = math.prod(struct.unpack(f">{data[3] - 1}I", data[8:header_end]))
    return data[:4] + struct.pack(">I", count) + data[8 : header_end + count * item]


def main(folder: Path) -> None:
    for part, count in COUNTS.items():
        for name in (f"{part}-images-idx3-ubyte.gz", f"{part}-labels-idx1-ubyte.gz"):
            Path(__file__).with_name(name).write_bytes(gzip.compress(cut(folder / name, count), mtime=0))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
