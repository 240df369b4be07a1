"""NumPy's aliases for elementwise functions that the Array API names differently."""

from gpudsl.tensor import elementwise, number_parts, transcendental

absolute = elementwise.abs
power = elementwise.pow
mod = elementwise.remainder
true_divide = elementwise.divide
invert = elementwise.bitwise_invert
bitwise_not = elementwise.bitwise_invert
left_shift = elementwise.bitwise_left_shift
right_shift = elementwise.bitwise_right_shift
around = number_parts.round
conjugate = number_parts.conj
arcsin = transcendental.asin
arccos = transcendental.acos
arctan = transcendental.atan
arctan2 = transcendental.atan2
arcsinh = transcendental.asinh
arccosh = transcendental.acosh
arctanh = transcendental.atanh
