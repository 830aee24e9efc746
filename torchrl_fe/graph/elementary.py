import math


def _reduced(x):
    shifted = x.fma(2 / math.pi, 1.5 * 2**52)
    k = shifted - 1.5 * 2**52
    r = k.fma(-1.5707963267948966, x)
    r = k.fma(-6.123233995736766e-17, r)
    r = k.fma(1.4973849048591698e-33, r)
    z = r * r
    s = 0.0
    s = z.fma(-1 / math.factorial(15), 1 / math.factorial(13))
    for n in (11, 9, 7, 5, 3):
        s = s.fma(z, (-1) ** (n // 2) / math.factorial(n))
    s = (s * z).fma(r, r)
    c = z.fma(1 / math.factorial(16), -1 / math.factorial(14))
    for n in (12, 10, 8, 6, 4, 2, 0):
        c = c.fma(z, (-1) ** (n // 2) / math.factorial(n))
    return shifted.bits(), s, c


def _pick(q, s, c):
    v = c.where((q << 63) < 0, s)
    return (v.bits() ^ ((q & 2) << 62)).from_bits()


def sin(x):
    q, s, c = _reduced(x)
    return _pick(q, s, c)


def cos(x):
    q, s, c = _reduced(x)
    return _pick(q + 1, s, c)


POLYNOMIALS = {"sin": sin, "cos": cos}
