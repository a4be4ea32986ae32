"""Random lines of Python that use tensordicts, with good and bad arguments.

A line may use the live dicts `d1`, `d2`, ... and the names that a Side provides.
"""

import math

DTYPES = ["float32", "float32", "float32", "float64", "int64", "int32", "uint8", "bool"]
LEAF_KEYS = ["a", "b", "c", "n.a"]
NESTED_KEYS = ["n", "m"]


class Steps:
    """Each method in `operations` gives a line about `self.td`, with `@` in place of its name."""

    def __init__(self, random, side):
        self.random, self.side, self.live, self.td = random, side, side.live, None

    def next(self):
        """The operation, the name of its dict, and the line."""
        name = self.pick(*self.live)
        self.td = self.live[name]
        self.shape = list(self.td.batch_size)
        operation = self.pick(*self.operations)
        return operation, name, getattr(self, operation)().replace("@", name)

    # Arguments

    def pick(self, *choices):
        return choices[self.random.randrange(len(choices))]

    def one_in(self, count):
        return self.random.randrange(count) == count - 1

    def option(self, text):
        return f", {text}" if self.one_in(3) else ""

    def lengths(self, *ranks):
        return [self.pick(2, 3, 2, 3, 4, 1) for _ in range(self.pick(*ranks))]

    def spoiled(self, shape):
        return [5, *shape[1:]] if self.one_in(12) else list(shape)

    def dim(self, extra=0):
        rank = len(self.shape) + extra
        if not rank or self.one_in(12):
            return self.pick(rank, -rank - 1)
        return self.random.randrange(-rank, rank)

    def array(self, shape, dtype=None):
        dtype = dtype or self.pick(*DTYPES)
        return f"array({list(shape)}, {dtype!r}, {self.random.randrange(20)})"

    def leaf(self, shape, dtype=None):
        """A value for an entry."""
        return self.array(shape, dtype)

    def number(self):
        return self.pick(2, 0, 1, 7, 2.5, True)

    def mask(self):
        return self.array(self.spoiled(self.shape), "bool")

    def key(self, leaves_only=False):
        keys = sorted(self.td.keys(True, leaves_only), key=str)
        if not keys or self.one_in(8):
            return self.pick("z", ("n", "z"), ("y", "z"), "c")
        return self.pick(*keys)

    def keys(self):
        return ", ".join(repr(self.key()) for _ in range(self.pick(1, 2)))

    def features(self, key):
        return [abs(n) for n in self.described(key)[2][len(self.shape) :]]

    def described(self, key):
        try:
            return self.td._describe(key)
        except (KeyError, RuntimeError):  # missing, or of different ranks in a stack
            return None, None, ()

    def term(self, length):
        def position():
            return length if not length or self.one_in(15) else self.pick(*range(-length, length))

        return self.pick(
            lambda: str(position()),
            lambda: str(position()),
            lambda: self.pick("S[:]", "S[1:]", "S[:2]", "S[::2]", "S[-2:9]"),
            lambda: self.pick("S[:]", "S[1:]", "S[:1]", "S[1:3]", "S[2:1]", "S[::-1]"),
            lambda: self.pick("{}", "tensor({})").format(
                self.pick([0], [length - 1, 0][:length] or [0], [-1])
            ),
            lambda: self.pick(self.array(self.spoiled([length]), "bool"), f"tensor({position()})"),
        )()

    def index(self):
        terms = [self.term(n) for n in self.shape[: self.pick(1, 1, 2, 3)]] or ["0"]
        if self.one_in(8):
            terms = ["...", self.term(self.shape[-1])] if self.shape else ["..."]
        if self.one_in(10):
            terms.insert(self.pick(0, len(terms)), self.pick("None", "None", "..."))
        if self.one_in(20):
            return self.pick(self.mask(), "()", "range(1)", "tensor([[0], [-1]])")
        return terms[0] if len(terms) == 1 else f"({', '.join(terms)})"

    def rows(self):
        """An index, and the batch size that it gives."""
        index = self.index()
        try:
            return index, list(self.td[self.side.evaluate(index)].batch_size)
        except (IndexError, RuntimeError, ValueError):
            return index, self.shape[1:]

    def entries(self, shape, depth=0):
        items = [
            f"{key!r}: {self.leaf(shape + self.lengths(0, 0, 1, 2), 'float32' if plain else None)}"
            for plain in [self.one_in(2)]
            for key in self.pick(["b", "a"], ["a"], ["a", "b", "c"], ["c", "n.a"])
        ]
        if depth < 2 and self.one_in(2 + 2 * depth):
            nested = self.pick(self.entries, self.entries, self.dense, self.lazy)
            longer = shape if nested == self.entries else shape + self.lengths(0, 1)
            items.insert(
                self.pick(0, 1), f"{self.pick(*NESTED_KEYS)!r}: {nested(longer, depth + 1)}"
            )
        return "{" + ", ".join(items) + "}"

    def dense(self, shape, depth=0):
        names = f", names={list('xyz'[: len(shape)])}" if not depth and self.one_in(4) else ""
        return f"TensorDict({self.entries(shape, depth)}, {shape}{names})"

    def lazy(self, shape, depth=0):
        if not shape or not all(shape):
            return self.dense(shape, depth)
        dim = self.random.randrange(len(shape))
        member = self.dense(shape[:dim] + shape[dim + 1 :], 2 if depth else 0)
        return f"lazy_stack([shifted({member}, i) for i in range({shape[dim]})], {dim})"

    def fresh(self):
        made = self.pick(self.dense, self.dense, self.lazy)(self.lengths(1, 2, 2, 1, 3, 0))
        return made + self.pick("", "", "", "", "", ".lock_()", ".share_memory_()")

    def like(self, shape, same_keys=False):
        """A dict with the keys and feature dims of this one, or nearly."""
        shape, dtype = self.spoiled(shape), self.pick(None, None, None, "float64", "int32")
        left_out = self.key(True) if not same_keys and self.one_in(3) else None
        extra = [f"'z': {self.array(shape)}"] if self.one_in(10) else []

        def imitate(td, path, items):
            for name in td.sorted_keys:
                key = (*path, name) if path else name
                value = self.leaf_like(key, shape, dtype) or imitate(td[name], (*path, name), [])
                items += [f"{name!r}: {value}"] * (key != left_out)
            longer = shape + list(td.batch_size[len(self.shape) :])
            return f"TensorDict({{{', '.join(items)}}}, {longer})"

        return imitate(self.td, (), extra)

    def leaf_like(self, key, shape, dtype):
        """None for a nested dict."""
        if key not in self.td.keys(True, True):
            return None
        return self.leaf(shape + self.features(key), dtype or self.dtype_at(key))

    def dtype_at(self, key):
        return self.described(key)[1] or "float32"

    def source(self, shape):
        made = self.like(shape)
        return self.pick(made, made, made + ".to_dict()")

    # Operations

    def construct(self):
        shape = self.lengths(0, 1, 2)
        return self.pick(
            self.fresh,
            lambda: f"TensorDict({self.entries(shape)}, {self.spoiled(shape)})",
            lambda: f"TensorDict(a={self.array([2, 3])}, b=[1.5, 2], batch_size=2)",
            lambda: f"TensorDict({{'a': 1, ('n', 'b'): 2.5, 'c': True}}{self.option('lock=True')})",
            lambda: f"TensorDict(@.to_dict(), {self.shape[:1]})",
        )()

    def from_dict(self):
        option = self.pick("auto_batch_size=True", f"batch_size={self.shape}", "batch_size=[]")
        return f"TensorDict.from_dict(@.to_dict(), {option})"

    def describe(self):
        return self.pick(
            "len(@)", "@.batch_dims", "@.size(0)", "@.is_empty()", "@.sorted_keys", "@.depth",
            "@.to_dict()", "bool(@)", "list(@)", "reversed(@)", "@.dtype", f"{self.key()!r} in @",
        )  # fmt: skip

    def text(self):
        return "repr(@)"

    def listing(self):
        flags = f"{self.one_in(2)}, {self.one_in(2)}{self.option('sort=True')}"
        return f"list(@.{self.pick('keys', 'values', 'items')}({flags}))"

    def get(self):
        return self.pick("@[{!r}]", "@.get({!r})", "@.get({!r}, 3)").format(self.key())

    def get_at(self):
        return f"@.get_at({self.key(True)!r}, {self.index()})"

    def get_rows(self):
        return f"@[{self.index()}]"

    def sub_dict(self):
        return f"@._get_sub_tensordict({self.index()})"

    def set(self):
        key = self.pick(self.key(), self.pick(*LEAF_KEYS))
        shape = self.spoiled(self.shape)
        value = self.pick(self.leaf, self.leaf, self.leaf, self.dense)(shape + self.lengths(0, 1))
        return self.pick("@.set({!r}, {})", "@.__setitem__({!r}, {})").format(key, value)

    def set_(self):
        key = self.key(True)
        value = self.leaf(self.spoiled(self.shape) + self.features(key))
        return self.pick("@.set_({!r}, {})", "@.set({!r}, {}, inplace=True)").format(key, value)

    def set_at_(self):
        key, (index, shape) = self.key(True), self.rows()
        value = self.leaf(self.spoiled(shape) + self.features(key), self.dtype_at(key))
        return f"@.set_at_({key!r}, {value}, {index})"

    def set_rows(self):
        index, shape = self.rows()
        return f"@.__setitem__({index}, {self.number() if self.one_in(5) else self.source(shape)})"

    def setdefault(self):
        return f"@.setdefault({self.key()!r}, {self.array(self.shape)})"

    def update(self):
        source = self.pick(self.source, self.source, self.dense)(self.shape)
        return f"@.update({source}{self.option('clone=True')})"

    def update_in_place(self):
        return f"@.update({self.source(self.shape)}, inplace=True)"

    def update_(self):
        if self.one_in(4):
            return f"@.copy_({self.pick(self.like(self.shape), 'shifted(@.clone(), 1)')})"
        return (
            f"@.update_({self.source(self.shape)}{self.option(f'keys_to_update=[{self.keys()}]')})"
        )

    def update_at_(self):
        index, shape = self.rows()
        form = self.pick("@.update_at_({}, {})", "@.copy_at_({}, {}, fast=False)")
        return form.format(self.like(shape), index)

    def fill_(self):
        return f"@.fill_({self.key()!r}, {self.number()})"

    def zero_(self):
        return "@.zero_()"

    def masked_fill(self):
        return f"@.masked_fill{self.pick('_', '')}({self.mask()}, {self.pick(0, 1, 7)})"

    def remove(self):
        forms = "@.pop({!r})", "@.pop({!r}, None)", "@.del_({!r})", "delitem(@, {!r})"
        return self.pick(*forms).format(self.key())

    def rename_key_(self):
        new = self.pick("r", ("n", "r"), self.key(True))
        return f"@.rename_key_({self.key()!r}, {new!r}{self.option('safe=True')})"

    def select(self):
        return f"@.select({self.keys()}{self.option('strict=False')}{self.option('inplace=True')})"

    def exclude(self):
        return f"@.exclude({self.keys()}{self.option('inplace=True')})"

    def flatten_keys(self):
        return f"@.flatten_keys('.'{self.option('inplace=True')})"

    def unflatten_keys(self):
        return f"@.unflatten_keys('.'{self.option('inplace=True')})"

    def new_shape(self):
        count = math.prod(self.shape)
        return self.pick([-1], [count], [1, count], [2, -1], self.shape[::-1], [count + 1])

    def view(self):
        return f"@.view({self.pick('', '*')}{self.new_shape() or [1]})"

    def reshape(self):
        return f"@.reshape({self.pick('', '*')}{self.new_shape() or [1]})"

    def flatten(self):
        return self.pick("@.flatten()", f"@.flatten({self.dim()}, {self.dim()})")

    def unflatten(self):
        return f"@.unflatten({self.dim()}, {self.pick((1, -1), (2, 1), (2, 2), (1, 3))})"

    def permute(self):
        dims = list(range(len(self.shape)))
        self.random.shuffle(dims)
        return f"@.permute({dims[:-1] + [self.dim()] if self.one_in(6) else dims})"

    def transpose(self):
        return f"@.transpose({self.dim()}, {self.dim()})"

    def squeeze(self):
        return f"@.squeeze({self.pick('', self.dim())})"

    def unsqueeze(self):
        return f"@.unsqueeze({self.dim(1)})"

    def expand(self):
        stretched = [3 if n == 1 else n for n in self.shape]
        return f"@.expand({self.lengths(0, 1) + self.spoiled(stretched) or [2]})"

    def split(self):
        return f"@.split({self.pick(1, 2, 9, [1, 1], [2, 1], [1, 3])}, {self.dim()})"

    def chunk(self):
        return f"@.chunk({self.pick(2, 1, 3, 0)}, {self.dim()})"

    def unbind(self):
        return f"@.unbind({self.dim()})"

    def gather(self):
        dim, shape = self.dim(), list(self.shape)
        if -len(shape) <= dim < len(shape):
            shape[dim] = 2
        return f"@.gather({dim}, {self.array(shape, 'int64')} % 2)"

    def masked_select(self):
        return f"@.masked_select({self.mask()})"

    def where(self):
        return f"@.where({self.mask()}, {self.pick('shifted(@.clone(), 1)', '@.clone().zero_()')})"

    def clone(self):
        return self.pick("@.clone()", "@.to_tensordict()")

    def copy(self):
        return self.pick("@.copy()", "@.clone(False)")

    def contiguous(self):
        return "@.contiguous()"

    def empty(self):
        return f"@.empty({self.pick('', 'recurse=True')})"

    def batch_size(self):
        return f"setattr(@, 'batch_size', {self.pick(self.shape[:-1], self.spoiled(self.shape))})"

    def names(self):
        names = self.pick(list("xyzuvw"), [None, *"yzuvw"], list("xxzuvw"))[: len(self.shape)]
        return f"setattr(@, 'names', {self.pick(names, names, None)})"

    def lock(self):
        return self.pick("@.lock_()", "@.unlock_()", "@.unlock_()")

    def share_memory_(self):
        return "@.share_memory_()"

    def memmap(self):
        method = self.pick("memmap", "memmap_", "memmap_like")
        return f"@.{method}({self.pick('', 'new_path()')})"

    def load_memmap(self):
        return "TensorDict.load_memmap(saved(@))"

    def consolidate(self):
        return "@.consolidate()"

    def storage(self):
        return "(@.is_shared(), @.is_memmap())"

    def apply(self):
        return self.pick(
            "@.apply(lambda x: x * 2)",
            "@.apply(lambda x: x[None], batch_size=[1])",
            "@.apply(lambda x: None if x.ndim % 2 else x, filter_empty=True)",
            f"@.apply(lambda x, y: x * y, {self.like(self.shape, True)})",
            "@.named_apply(lambda key, x: x * len(key), nested_keys=True)",
        )

    def apply_(self):
        return self.pick("@.apply_(lambda x: x * x)", "@.apply(lambda x: x * x, inplace=True)")

    def parts(self):
        other = self.pick("@", "shifted(@.clone(), 1)", self.like(self.shape, True))
        return f"[@, {other}]"

    def stack(self):
        return f"xp.stack({self.parts()}, {self.dim(1)})"

    def cat(self):
        return f"cat({self.parts()}, {self.dim()})"

    def lazy_stack(self):
        other = self.pick("shifted(@.clone(), 1)", "@.clone().exclude('a')")
        return f"lazy_stack([@, {other}], {self.dim(1)})"

    def members(self):
        return self.pick("@.tensordicts", "@.stack_dim", "@.append(@.tensordicts[0].clone())")

    def operand(self):
        return self.pick(self.number(), "shifted(@.clone(), 1)", self.like(self.shape, True))

    def compare(self):
        scalars = repr(dict.fromkeys(sorted(self.td.keys(True, True), key=str), 1))
        other = self.pick(self.operand(), self.operand(), "@.to_dict()", scalars)
        return f"@ {self.pick('==', '!=', '<', '>=')} {other}"

    def truth(self):
        return f"(@ > 3).{self.pick('all', 'any')}({self.pick('', self.dim())})"

    def arithmetic(self):
        return self.pick(
            f"@.float() {self.pick('+', '-', '*', '/')} {self.pick(2, 2.5, '@.double()')}",
            f"@ {self.pick('+', '*')} {self.operand()}",
            f"@.float() * {self.array(self.shape, 'float32')}",
            self.pick("-@.float()", "abs(@.float())", "2 - @.float()", "@.float() ** 2"),
            f"@.float().{self.pick('sqrt()', 'clamp_max(5)', 'add(@.float(), alpha=2)')}",
        )

    def arithmetic_(self):
        return f"@.{self.pick('add_', 'mul_', '__iadd__')}({self.pick(2, '@.clone()')})"

    def reduce(self):
        return f"@.float().{self.pick('sum', 'mean')}({self.pick('', self.dim())})"


_METHODS = list(vars(Steps))
Steps.operations = [
    name
    for name in _METHODS[_METHODS.index("construct") : _METHODS.index("reduce") + 1]
    if name not in ("new_shape", "parts", "operand")
] + ["get_rows", "get_rows", "get_rows", "sub_dict", "set_rows", "update_", "get"]


class StackWrites(Steps):
    """Writes to stacks, mostly through index arrays and masks, which Steps seldom comes to."""

    operations = ["set_rows", "set_at_", "update_at_"] * 3
    operations += ["sub_dict", "update_", "fill_", "masked_fill", "transpose"]

    def fresh(self):
        shape = self.lengths(1, 2, 2, 3)
        holder = f"TensorDict({{'a': {self.array(shape)}, 'n': {self.lazy(shape, 1)}}}, {shape})"
        return self.pick(self.lazy(shape), self.lazy(shape), holder)

    def term(self, length):
        if not length or self.one_in(3):
            return super().term(length)
        rows = self.random.sample(range(length), min(length, 2))
        return self.pick(str(rows), f"tensor({rows})", self.array([length], "bool"))
