"""A decoder written from docs/reference/format.md. It shares no code with the package."""

import base64
import hashlib
import itertools
import json
import math
import os
import struct
import zlib

import ml_dtypes
import numpy as np
import zstandard


def read_file(address):
    with open(address, "rb") as file:
        content = file.read()
    length, checksum, version, magic = struct.unpack("<I16sI4s", content[-28:])
    frame = content[-28 - length : -28]
    assert (version in (1, 2, 3), magic) == (True, b"ExCP")
    assert hashlib.sha256(frame + content[-8:-4]).digest()[:16] == checksum
    header, records, offset = json.loads(zstandard.decompress(frame)), [], 0
    for size, crc in header["records"]:
        records.append(content[offset : offset + size])
        assert zlib.crc32(records[-1]) == crc
        offset += size
    return header | {"version": version}, records, checksum.hex()


def read_manifest(address):
    """Each array gets a `series`, and `pieces` as a list of [box, file, record, mode]."""
    manifest, records, checksum = read_file(address)
    arrays = [leaf for leaf in manifest["leaves"] if "dtype" in leaf]
    if manifest["version"] == 1:
        for leaf in arrays:
            leaf["series"] = (
                "weights" if leaf["role"] == "weight" or leaf["coding"] == "factored" else "state"
            )
            leaf["pieces"] = [[*piece, int(leaf["coding"] == "exact")] for piece in leaf["pieces"]]
        return manifest, checksum
    numbers = iter(from_planes(records[0], np.dtype("<i8")).tolist())
    for leaf in arrays:
        columns = [list(itertools.islice(numbers, leaf["pieces"])) for _ in range(2 * len(leaf["shape"]) + 3)]
        leaf["pieces"] = [
            [list(zip(row[:-3:2], row[1:-3:2], strict=True)), *row[-3:]] for row in zip(*columns, strict=True)
        ]
    return manifest, checksum


def from_planes(record, dtype):
    planes = zstandard.decompress(record)
    count = len(planes) // dtype.itemsize
    return np.frombuffer(b"".join(planes[index::count] for index in range(count)), dtype)


def paths(skeleton, prefix=()):
    if skeleton == "leaf":
        yield prefix
    elif skeleton is not None:
        for key, child in skeleton[1]:
            yield from paths(child, (*prefix, str(key)))


def byte_vector(record, length):
    if record[0] == 0:
        return list(zstandard.decompress(record[1:]))
    (size,) = struct.unpack("<I", record[1:5])
    vector, position, values = [0] * length, 0, iter(zstandard.decompress(record[5 + size :]))
    for run in zstandard.decompress(record[5 : 5 + size]):
        position += run
        if run != 255:
            vector[position] = next(values)
            position += 1
    return vector


def noise(seed, std, shape):
    def mix(x):
        x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
        x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
        return x ^ x >> 16

    k = struct.unpack("<6I", hashlib.sha256(str(seed).encode()).digest()[:24])
    totals = []
    for index in range(math.prod(shape)):
        r, c = divmod(index, shape[-1])
        words = [mix((mix(r ^ k[2 * j]) + mix(c ^ k[2 * j + 1])) % 2**32) for j in range(3)]
        totals.append(sum(sum(divmod(word, 65536)) for word in words) - 196605)
    return np.array(totals, np.float32).reshape(shape) * np.float32(std / math.sqrt((2**32 - 1) / 2))


class Bits:
    def __init__(self, record):
        self.bits = (byte >> place & 1 for byte in record for place in range(7, -1, -1))

    def string(self, length):
        return bytes(self.number(8) for _ in range(length))

    def number(self, width):
        return sum(next(self.bits) << place for place in reversed(range(width)))

    def real(self):
        return np.float32(struct.unpack("<f", struct.pack("<I", self.number(32)))[0])

    def naturals(self, count):
        shift, values = self.number(5) if count else 0, [0] * count
        for place in range(shift):
            values = [value + (next(self.bits) << place) for value in values]
        for index in range(count):
            while not next(self.bits):
                values[index] += 1 << shift
        return values

    def chosen(self, items):
        if not items:
            return []
        inverted, gaps = self.number(1), self.naturals(self.number(len(items).bit_length()))
        marked = {total - 1 for total in itertools.accumulate(gap + 1 for gap in gaps)}
        return [item for index, item in enumerate(items) if (index in marked) != inverted]

    def integers(self, count):
        values, still_open = [0] * count, self.chosen(range(count))
        for index in still_open:
            values[index] = 1 - 2 * next(self.bits)
        for _ in range(self.number(2) - 1 if still_open else 0):
            still_open = self.chosen(still_open)
            for index in still_open:
                values[index] += sign(values[index])
        for index, more in zip(still_open, self.naturals(len(still_open)), strict=True):
            values[index] += sign(values[index]) * more
        return values


def sign(number):
    return (number > 0) - (number < 0)


def power(x):
    return (64, 76, 91, 108)[x % 4] / 64 * 2.0 ** (x // 4)


def low_rank_part(bits, exponents, n, m):
    product = np.zeros((n, m), np.int64)  # in 1024ths, so that nothing here can round
    for exponent in sorted(set(exponents)):
        count = exponents.count(exponent)
        left, right = (np.reshape(bits.integers(count * side), (count, side)) for side in (n, m))
        product += left.T @ right << 10 - exponent
    return (product / 1024).astype(np.float32)


def read_sizes(bits, classes, total):
    used = bits.number(6)
    roots, tables = bits.integers(total * used), []
    for first in range(total):
        squares = [root * root for root in roots[first * used : (first + 1) * used]] + [0] * (48 - used)
        spare = 4096 - sum(map(bool, squares))
        frequencies = [square and 1 + square * spare // sum(squares) for square in squares]
        frequencies[squares.index(max(squares))] += 4096 - sum(frequencies)
        tables.append([(token, f, rank) for token, f in enumerate(frequencies) for rank in range(f)])

    rest = list(bits.bits)
    stream = np.packbits(rest[len(rest) % 8 :]).tobytes()
    count = 8 if len(classes) >= 2**17 else 1
    states, sizes = list(struct.unpack_from(f"<{count}Q", stream)), []
    words = (word for (word,) in struct.iter_unpack("<I", stream[8 * count :]))
    for number in classes:
        x = states.pop(0)
        token, frequency, rank = tables[number][x % 4096]
        width = max(token // 4 - 1, 0)
        x, low = divmod(frequency * (x // 4096) + rank, 2**width)
        sizes.append(token if token < 8 else (4 + token % 4) * 2**width + low)
        states.append(x if x >= 2**31 else x * 2**32 + next(words))
    assert (states, list(words)) == ([2**31] * count, [])
    return sizes


def signs_of(sizes):
    states, signs = [0] * 64, []
    for place, size in enumerate(sizes):
        state = states[place % 64]
        signs.append(-1 if (state + size) % 2 else 1)
        states[place % 64] = state // 2 ^ 5 * (state % 2) ^ 2 * (size % 4 in (1, 2))
    return signs


def trellis_values(bits, predecessor, r, c, restoring):
    has_outer, stores_outer, has_zeros, has_outliers = (bits.number(1) for _ in range(4))
    rows, columns = (bits.chosen(range(len(side))) if has_outer else range(len(side)) for side in (r, c))
    inner, n, m = [i * len(c) + j for i in rows for j in columns], len(rows), len(columns)
    flips, outliers = (bits.chosen(inner) if flag else [] for flag in (has_zeros, has_outliers))
    stored = (sorted(set(range(predecessor.size)) - set(inner)) if stores_outer else []) + outliers
    exact = from_planes(bits.string(bits.number(32)), np.dtype("<f4")) if stored else []

    step, (row_floor, column_floor, rank, shift, lowest, total) = bits.real(), bits.integers(6)
    r, c = [max(r[i], row_floor) for i in rows], [max(c[j], column_floor) for j in columns]
    low_rank = low_rank_part(bits, bits.integers(rank), n, m).ravel()
    a, b, centres, offsets, boosts = (bits.integers(count) for count in (n, m, total, total, total))
    classes = [(r[i] + c[j]) // 2**shift + a[i] + b[j] - lowest for i in range(n) for j in range(m)]
    classes = [min(max(number, 0), total - 1) for number in classes]
    sizes = read_sizes(bits, classes, total)

    magnitudes = [
        s + 0.5 + offsets[k] / 64 if s else centres[k] / 64 for s, k in zip(sizes, classes, strict=True)
    ]
    gains = [1 + restoring * boosts[k] / 32 for k in classes]
    steps = [float(step) * power(-row) * power(-column) for row in r for column in c]
    signs, magnitudes, gains, steps = map(np.float32, (signs_of(sizes), magnitudes, gains, steps))
    values = predecessor.copy()
    values[inner] += (signs * (magnitudes * gains) + low_rank) * steps
    if has_zeros:
        values[list({place for place in inner if predecessor[place] == 0} ^ set(flips))] = 0
    values[stored] = exact
    return values


def tile_values(record, predecessor, leaf, restoring):
    shape = predecessor.shape
    size = math.prod(shape)
    n = min((math.prod(shape[:k]) for k in range(len(shape) + 1)), key=lambda n: max(n, size // n))
    n = n if min(n, size // n) >= leaf.get("min_side", 16) else 1
    m, bits = size // n, Bits(record)
    scale, r, c = bits.real(), bits.integers(n), bits.integers(m)
    if leaf["coding"] == "factored":
        least = 2.0 ** (-24 if leaf["dtype"] == "float16" else -126) if scale else 0
        return np.float32([max(float(scale) * 2.0 ** (row + column), least) for row in r for column in c])
    if leaf["coding"] == "trellis":
        return trellis_values(bits, predecessor.ravel(), r, c, restoring)

    step, (row_floor, column_floor, length, classes, rank) = bits.real(), bits.integers(5)
    r, c = [max(level, row_floor) for level in r], [max(level, column_floor) for level in c]
    exponents, shifts, boosts = bits.integers(rank), bits.integers(classes), bits.integers(classes)
    low_rank = low_rank_part(bits, exponents, n, m)

    rows = sorted(range(n), key=r.__getitem__)
    lanes = [(start, j) for start in range(0, n, length) for j in range(m)]
    lanes.sort(key=lambda lane: c[lane[1]] + r[rows[min(lane[0] + length // 2, n - 1)]])
    grid, total = np.zeros((n, m), np.float32), len(lanes)
    for number in range(classes):
        width = total // classes + (number < total % classes)
        members, lanes, states = lanes[:width], lanes[width:], [0] * width
        odd_count = bits.number((length * width).bit_length())
        pools = iter(bits.integers(length * width - odd_count)), iter(bits.integers(odd_count))
        gain = np.float32(1 + restoring * boosts[number] / 32)
        for place, (lane, (start, j)) in itertools.product(range(length), enumerate(members)):
            k = next(pools[states[lane] % 2])
            q = 2 * k - states[lane] % 2 * sign(k)
            states[lane] = 2 * (states[lane] % 2) + ((states[lane] ^ q) >> 1 & 1)
            if start + place < n:
                grid[rows[start + place], j] = np.float32(q + sign(q) * shifts[number] / 64) * gain

    steps = np.array([[float(step) * power(-row) * power(-column) for column in c] for row in r], np.float32)
    values = predecessor.ravel() + ((grid + low_rank) * steps).ravel()
    rest = list(bits.bits)
    bits.bits, count = iter(rest), len(rest) // 64
    for position in [bits.number(32) for _ in range(count)]:
        values[position] = bits.real()
    return values


def paper_values(record, leaf, box, count):
    books = np.frombuffer(base64.b64decode(leaf["codebooks"]), ml_dtypes.bfloat16).reshape(-1, 15)
    table = np.array([-0.0, *books[box[0][0] if len(books) > 1 else 0].astype(np.float32)], np.float32)
    if leaf["coding"] == "moment":
        return table[
            [byte % 16 if leaf["role"] == "first" else byte // 16 for byte in byte_vector(record, count)]
        ]
    return table[
        [half for byte in byte_vector(record, (count + 1) // 2) for half in (byte % 16, byte // 16)][:count]
    ]


def dtype_of(leaf):
    return np.dtype(getattr(ml_dtypes, leaf["dtype"], leaf["dtype"]))


def reconstruction(chain, path, restoring=False):
    prefix, manifest = chain[-1]
    leaf = dict(zip(paths(manifest["skeleton"]), manifest["leaves"], strict=True))[path]
    modes, initial = {piece[3] for piece in leaf["pieces"]}, leaf["initial"]
    array = np.zeros(leaf["shape"], np.float32 if leaf["role"] else dtype_of(leaf))
    if isinstance(initial, dict):
        array = noise(**initial, shape=leaf["shape"])
    elif initial is not None:
        array[...] = initial
    elif 2 in modes or (0 in modes and leaf["role"] == "weight"):
        array = reconstruction(chain[:-1], path)

    for box, file, number, mode in leaf["pieces"]:
        if mode == 2:
            continue
        header, records, _ = read_file(prefix + (name := f"{leaf['series']}.{file}"))
        assert (header["id"], header["name"]) == (manifest["id"], name)
        part = array[(*(slice(*span) for span in box), ...)]
        if mode == 1:
            values = from_planes(records[number], dtype_of(leaf))
        elif leaf["coding"] in ("trellis", "tiled", "factored"):
            values = tile_values(records[number], part, leaf, restoring)
        else:
            values = part.ravel() + paper_values(records[number], leaf, box, part.size)
        part[...] = values.reshape(part.shape)
    return array


def decode(directory):
    """Each leaf by its path. Random keys are given as their raw data."""
    manifest, chain = read_manifest(f"{directory}/manifest")[0], []
    for ancestor in manifest["ancestors"]:
        prefix = os.path.normpath(os.path.join(directory, ancestor["location"] + "manifest"))[:-8]
        header, checksum = read_manifest(prefix + "manifest")
        assert checksum == ancestor["checksum"]
        chain.append((prefix, header))
    chain.append((f"{directory}/", manifest))

    leaves = {}
    for path, leaf in zip(paths(manifest["skeleton"]), manifest["leaves"], strict=True):
        if "float" in leaf:
            leaves[path] = struct.unpack(">d", bytes.fromhex(leaf["float"]))[0]
        elif "dtype" not in leaf:
            leaves[path] = leaf["value"] if "value" in leaf else base64.b64decode(leaf["bytes"])
        else:
            values = reconstruction(chain, path, restoring=True)
            if leaf["dtype"] == "float16":
                values = np.where(np.isfinite(values), values.clip(-65504, 65504), values)
            leaves[path] = values.astype(dtype_of(leaf))
    return leaves


def digest(leaves):
    """One hash of decoded leaves, for comparing with a frozen value."""
    content = b"".join(repr(path).encode() + np.asarray(leaves[path]).tobytes() for path in sorted(leaves))
    return hashlib.sha256(content).hexdigest()
