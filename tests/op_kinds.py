"""Adds every kind of op, dtype and reduction to a program."""

INTEGERS = ["int8", "uint8", "int32", "uint32", "int64", "uint64"]
FLOATS = ["float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"]


def add_every_kind(program, members, group, count, **fields):
    n, root = len(members), members[-1]
    shares = [count * (place % 3) + place // 3 for place in range(n)]  # uneven, and one of them empty
    for place, rank in enumerate(members):
        at_root = n * count if rank == root else 0
        to = [(place + 2 * other) % 4 * count for other in range(n)]
        back = [(other + 2 * place) % 4 * count for other in range(n)]
        for kind, in_count, out_count, extra in [
            ("all_reduce", count, count, {}),
            ("all_gather", count, n * count, {}),
            ("all_gather", shares[place], sum(shares), {"out_splits": shares}),
            ("reduce_scatter", n * count, count, {}),
            ("reduce_scatter", sum(shares), shares[place], {"in_splits": shares}),
            ("all_to_all", n * count, n * count, {}),
            ("all_to_all", sum(to), sum(back), {"in_splits": to, "out_splits": back}),
            ("broadcast", count, count, {"root": root}),
            ("reduce", count, count, {"root": root}),
            ("gather", count, at_root, {"root": root}),
            ("scatter", at_root, count, {"root": root}),
            ("barrier", 0, 0, {}),
        ]:
            key = program.op(rank, kind, in_count, out_count, group=group, **extra, **fields)
            if fields.get("is_async"):
                program.wait(rank, key)


def add_every_reduction(program):
    for dtype in INTEGERS + FLOATS:
        for reduce_op in ("sum", "avg", "product", "min", "max", "premul_sum"):
            program.everywhere("all_reduce", 5000, dtype=dtype, reduce_op=reduce_op)
    program.everywhere("all_reduce", 5000, dtype="bool")
    for dtype in ("int16", "complex128", "float8_e8m0fnu"):
        program.everywhere("all_gather", 5000, 5000 * len(program.ranks), dtype=dtype)
