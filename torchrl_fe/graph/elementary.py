"""The elementary functions, as polynomials on nodes with no branch.

Each is within about 2 ulp of torch's, and treats zeros, subnormals, infinities and NaN as that does. Whole
numbers pass between reals and integers through their bits, since AVX2 has no instruction for those casts.
"""

import math
import struct
import sys
from collections.abc import Callable, Sequence

from torchrl_fe.graph.nodes import Node, Operand
from torchrl_fe.graph.trees import where

# Lowest power first. Each is a least-squares fit at Chebyshev points, in 100 digits, of the expression beside it,
# weighted by its effect on the result. Later coefficients were fitted again to make up for rounding earlier ones.
# fmt: off
_SINE = (  # (sin(r) - r) / r**3, in r**2, for |r| <= pi / 4
    -0.1666666666666663, 0.008333333333321964, -0.00019841269829509392, 2.7557313602056448e-06,
    -2.50507455350433e-08, 1.5896130141911857e-10,
)
_COSINE = (  # (cos(r) - 1 + r**2 / 2) / r**4, likewise
    0.041666666666666595, -0.001388888888887345, 2.480158728910797e-05, -2.7557314254088463e-07,
    2.0875710949979437e-09, -1.1359052188560007e-11,
)
_EXPONENTIAL = (  # (exp(r) - 1 - r) / r**2, in r, for |r| <= log(2) / 2
    0.5, 0.16666666666666677, 0.04166666666666668, 0.008333333333321452,
    0.0013888888888877453, 0.0001984126988652132, 2.480158734058057e-05, 2.755724385390407e-06,
    2.755725925394686e-07, 2.5109149351381362e-08, 2.0919481038666667e-09,
)
_LOGARITHM = (  # 2 * (atanh(r) - r) / r**3, in r**2, for |r| <= 3 - sqrt(8)
    0.6666666666666736, 0.399999999994054, 0.2857142874409353, 0.22222198421833056,
    0.18183571329137765, 0.15313887709334173, 0.14797453420590312,
)
_LONG_LOGARITHM = (  # 2 * (atanh(r) - r - r**3 / 3) / r**5, likewise
    0.39999999999999974, 0.2857142857144667, 0.22222222217219992, 0.18181818903619335,
    0.15384554881821977, 0.1333638548178766, 0.11673574298433038, 0.11998439524160724,
)
_ARCTANGENT = (  # (atan(r) - r) / r**3, in r**2, for |r| <= 1
    -0.3333333333333305, 0.19999999999948692, -0.14285714282430603, 0.11111111003070195,
    -0.0909090693678928, 0.07692279100141299, -0.06666398235338833, 0.058804942151028966,
    -0.052533727398851156, 0.04721837780624372, -0.04217932593085042, 0.03661692717339251,
    -0.029864802344720724, 0.021937451922144528, -0.013856384849802467, 0.007165513849976449,
    -0.0028690953830981403, 0.0008257739271936288, -0.00015096686788505721, 1.3106189992254391e-05,
)
_NEAR_ERF = (  # erf(r) / r - 1, in r**2, for |r| <= 1
    0.12837916709551256, -0.3761263890318347, 0.11283791670943219, -0.026866170643026575,
    0.005223977605729017, -0.0008548325919650351, 0.00012055293465202454, -1.4924712509759736e-05,
    1.644715487903636e-06, -1.6206608509905453e-07, 1.3712629789027252e-08, -7.783074442548796e-10,
)
_FAR_ERF = (  # log(erfc(1 + r)), in r, for 0 <= r <= 5
    -1.8496055099332491, -2.6389675142345284, -0.8431072563718397, -0.041561097783580254,
    0.010033822774580472, -0.0019778870840018404, 0.00023726314118538696, 2.6432329315979888e-05,
    -2.744214247834184e-05, 9.98283563750937e-06, -2.4213029137822297e-06, 4.005831981395152e-07,
    -3.797699760462007e-08, 1.9430634541349637e-10, 3.8560820988430205e-10, -3.0886177595783815e-11,
)
# fmt: on

# Sums of floats. The parts of pi / 2 are all positive, so that taking 0 times each from -0 leaves -0.
_HALF_PI_PARTS = (math.pi / 2, 6.123233995736765e-17, 1.082856673921914e-32)
_LOG_2 = math.log(2)
_REST_OF_LOG_2 = 2.3190468138462996e-17
_REST_OF_TWO_THIRDS = 2**-53 / 3

_ROUNDER = 1.5 * 2**52  # adding it rounds to a whole number, which is then in the lowest bits
_FRACTION_BITS = 52
_EXPONENT_BIAS = 1023
_SIGN_BIT = 1 << 63
_EXP_LIMIT = 750.0  # beyond it, exp is 0 or infinite


def sin(x: Node) -> Node:
    """The sine, for `|x| <= 2**40`."""
    return _sine_turned_by(0, x)


def cos(x: Node) -> Node:
    """The cosine, for `|x| <= 2**40`. It shares all but its last few nodes with the sine."""
    return _sine_turned_by(1, x)


def _sine_turned_by(quarter_turns: int, x: Node) -> Node:
    rounded = x.fma(2 / math.pi, _ROUNDER)
    rest = x
    for part in _HALF_PI_PARTS:
        rest = (rounded - _ROUNDER).fma(-part, rest)
    square = rest * rest
    excess = square.fma(_polynomial(_SINE, square), 0.0)  # adding 0 keeps the sine of -0 negative
    sine = excess.fma(rest, rest)
    cosine = _polynomial((1.0, -0.5, *_COSINE), square)
    quadrant = rounded.bits() + quarter_turns
    chosen = cosine.where((quadrant << 63) < 0, sine)
    return (chosen.bits() ^ ((quadrant & 2) << 62)).from_bits()


def exp(x: Node) -> Node:
    """The exponential."""
    return _exp_of_sum(x, 0.0)


def expm1(x: Node) -> Node:
    """`exp(x) - 1`, with no cancellation near 0."""
    power, excess = _split_exp(_at_most(_at_least(x, -40.0), 710.0))
    half_scale = _power_of_two(power - 1)  # the whole scale can overflow where the result does not
    return x.where(x.abs() < 2**-54, 2 * half_scale.fma(excess, half_scale - 0.5))


def tanh(x: Node) -> Node:
    """The hyperbolic tangent."""
    power, excess = _split_exp(-2 * _at_most(x.abs(), 20.0))
    scale = _power_of_two(power)
    return _with_sign_of(x, scale.fma(-excess, 1 - scale) / scale.fma(excess, 1 + scale))


def erf(x: Node) -> Node:
    """The error function."""
    size = _at_most(x.abs(), 6.0)
    near = size.fma(_polynomial(_NEAR_ERF, size * size), size)
    power, excess = _split_exp(_polynomial(_FAR_ERF, size - 1))
    scale = _power_of_two(power)
    far = 1 - scale.fma(excess, scale)
    return _with_sign_of(x, near.where(size < 1, far))


def _split_exp(x: Node, tail: Operand = 0.0) -> tuple[Node, Node]:
    """`power` and `excess` with `exp(x + tail) = 2**power * (1 + excess)`. Only the low bits of `power` count."""
    rounded = x.fma(1 / _LOG_2, _ROUNDER)
    power = rounded - _ROUNDER
    head = power.fma(-_LOG_2, x)  # exact
    tail = power.fma(-_REST_OF_LOG_2, tail)
    rest = head + tail
    return rounded.bits(), head + (rest * rest).fma(_polynomial(_EXPONENTIAL, rest), tail)


def _power_of_two(power: Node) -> Node:
    return ((power + _EXPONENT_BIAS) << _FRACTION_BITS).from_bits()


def _exp_of_sum(x: Node, tail: Operand) -> Node:
    power, excess = _split_exp(_at_most(_at_least(x, -_EXP_LIMIT), _EXP_LIMIT), tail)
    half = power.shift_in_zeros(1)  # in two factors, so that the product overflows or underflows by itself
    scale = _power_of_two(half)
    return scale.fma(excess, scale) * _power_of_two(power - half)


def log(x: Node) -> Node:
    """The natural logarithm."""
    return _log_or_its_limit(x, _log_plus(*_split_log(x), 0.0))


def log1p(x: Node) -> Node:
    """`log(1 + x)`, with no cancellation near 0."""
    total = 1 + x
    lost = (x - (total - 1)) / total
    return x.where(x == 0, _log_or_its_limit(total, _log_plus(*_split_normal_log(total), lost)))


def _split_log(x: Node) -> tuple[Node, Node]:
    """`power` and `excess` with `x = 2**power * (1 + excess)`, and `1 + excess` from sqrt(1 / 2) to sqrt(2)."""
    is_subnormal = x < sys.float_info.min
    power, excess = _split_normal_log((x * 2.0**_FRACTION_BITS).where(is_subnormal, x))
    return (power - _FRACTION_BITS).where(is_subnormal, power), excess


def _split_normal_log(x: Node) -> tuple[Node, Node]:
    least = _bits_of(math.sqrt(0.5))
    carried = x.bits() + (_bits_of(1.0) - least)  # a fraction above sqrt(2) carries into the exponent
    exponent = (carried.shift_in_zeros(_FRACTION_BITS) | _bits_of(_ROUNDER)).from_bits()
    fraction = ((carried & (2**_FRACTION_BITS - 1)) + least).from_bits()
    return exponent - (_ROUNDER + _EXPONENT_BIAS), fraction - 1


def _log_plus(power: Node, excess: Node, tail: Operand) -> Node:
    """`log(2**power * (1 + excess)) + tail`, by `log(1 + excess) = 2 * atanh(ratio)`."""
    ratio = excess / (2 + excess)
    square = ratio * ratio
    # The largest term is then exact, as 2 * ratio = excess - ratio * excess.
    correction = square.fma(_polynomial(_LOGARITHM, square), -excess)
    return power.fma(_LOG_2, excess + ratio.fma(correction, power.fma(_REST_OF_LOG_2, tail)))


def _log_or_its_limit(x: Node, logarithm: Node) -> Node:
    outside = where(x == 0, -math.inf, where(x < 0, math.nan, x))
    return logarithm.where((x > 0) & (x < math.inf), outside)


def _long_log(x: Node) -> tuple[Node, Node]:
    """The logarithm as a sum of two floats, right to about 63 bits. Each `lost_` is an error of rounding."""
    power, excess = _split_log(x)
    ratio = excess / (2 + excess)
    lost_by_ratio = (-ratio).fma(excess, ratio.fma(-2.0, excess)) / (1 + ratio)
    square = ratio * ratio
    cube = square * ratio
    lost_in_cube = ratio.fma(ratio.fma(ratio, -square), square.fma(ratio, -cube))
    series = _polynomial(_LONG_LOGARITHM, square)
    factor = square.fma(series, 2 / 3)
    lost_in_factor = square.fma(series, 2 / 3 - factor) + _REST_OF_TWO_THIRDS
    of_fraction = cube.fma(factor, 2 * ratio)
    lost_in_fraction = cube.fma(factor, 2 * ratio - of_fraction)
    head = power.fma(_LOG_2, of_fraction)
    lost_in_head = power.fma(_LOG_2, -head) + of_fraction
    tail = cube.fma(lost_in_factor, factor.fma(lost_in_cube, lost_by_ratio + lost_in_fraction))
    return _log_or_its_limit(x, head), power.fma(_REST_OF_LOG_2, tail + lost_in_head)


# Torch multiplies these out too, when the exponent is a Python number.
_SMALL_POWERS: dict[float, Callable[[Node], Node]] = {
    1.0: lambda x: x,
    2.0: lambda x: x * x,
    3.0: lambda x: x * x * x,
    -1.0: lambda x: 1 / x,
    -2.0: lambda x: 1 / (x * x),
}


def raised(base: Node, exponent: Node) -> Node:
    """`base ** exponent`, with the special cases of C's `pow`."""
    if exponent.op == "constant" and exponent.detail in _SMALL_POWERS:
        return _SMALL_POWERS[exponent.detail](base)
    head, tail = _long_log(base.abs())
    product = exponent * head
    lost = exponent.fma(tail, exponent.fma(head, -product))
    size = _exp_of_sum(product, lost.where(product.abs() < _EXP_LIMIT, 0.0))
    size = where((exponent == 0) | (head == 0), 1.0, size)  # even where the other is infinite or NaN

    is_whole = exponent.floor() == exponent
    is_odd = is_whole & ((exponent * 0.5).floor() != exponent * 0.5)
    has_no_root = (base < 0) & (base > -math.inf) & ~is_whole
    return where(has_no_root, math.nan, _with_sign_of(base, size).where(is_odd, size))


def atan2(y: Node, x: Node) -> Node:
    """The angle of the point `(x, y)`."""
    is_steep = y.abs() > x.abs()
    shorter = x.abs().where(is_steep, y.abs())
    longer = y.abs().where(is_steep, x.abs())
    slope = (shorter / longer).where(shorter != longer, longer > 0)  # also for two zeros or two infinities
    square = slope * slope
    angle = (square * slope).fma(_polynomial(_ARCTANGENT, square), slope)
    angle = (math.pi / 2 - angle).where(is_steep, angle)
    return _with_sign_of(y, (math.pi - angle).where(x.bits() < 0, angle))


def fmod(dividend: Node, divisor: Node) -> Node:
    """The exact remainder with the sign of the dividend, for a quotient below `2**52` in size."""
    size = dividend.abs()
    period = divisor.abs()
    rest = (size / period).floor().fma(-period, size)
    rest = (rest + period).where(rest < 0, rest)  # the division was rounded up to a whole number
    return dividend.where(size < period, _with_sign_of(dividend, rest))


def _polynomial(coefficients: Sequence[float], x: Node) -> Node:
    total = x.graph.constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _at_most(x: Node, limit: float) -> Node:
    """One instruction, where `minimum` also allows for a limit that is NaN."""
    return where(x > limit, limit, x)


def _at_least(x: Node, limit: float) -> Node:
    return where(x < limit, limit, x)


def _with_sign_of(signed: Node, size: Node) -> Node:
    return (size.bits() | (signed.bits() & _SIGN_BIT)).from_bits()


def _bits_of(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]


POLYNOMIALS: dict[str, Callable[..., Node]] = {
    "sin": sin,
    "cos": cos,
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log1p": log1p,
    "tanh": tanh,
    "erf": erf,
    "pow": raised,
    "atan2": atan2,
    "fmod": fmod,
}
