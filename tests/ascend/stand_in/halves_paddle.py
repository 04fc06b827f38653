"""The 16-bit arithmetic that an NPU has, and that Paddle cannot borrow from the CPU."""

import paddle


def install():
    paddle.matmul, paddle.Tensor.add_ = _matmul, _add_


def _matmul(a, b, *flips, plain=paddle.matmul, **options):
    if a.element_size() != 2:
        return plain(a, b, *flips, **options)
    return plain(a.astype("float32"), b.astype("float32"), *flips, **options).astype(a.dtype)


def _add_(x, y, plain=paddle.Tensor.add_):
    if x.element_size() != 2:
        return plain(x, y)
    return x.copy_((x.astype("float32") + y.astype("float32")).astype(x.dtype), False)
