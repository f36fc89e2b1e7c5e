"""Print `kernels/maths/coefficients.py`. They are part of numerics version 1, so the output is committed."""

import mpmath as mp

mp.mp.dps = 60


def fit(function, low, high, terms):
    """Interpolates at the Chebyshev nodes. The constant term comes first."""
    return [float(each) for each in reversed(mp.chebyfit(function, [low, high], terms))]


def scaled_erfc(t):
    x = 4 * (1 + t) / (1 - t + mp.mpf(10) ** -20)  # The fit also looks at t = 1.
    return (1 + 2 * x) * mp.exp(x * x) * mp.erfc(x)


def parts(value, count, first_bits=53):
    """`value` as a sum of doubles."""
    with mp.workprec(first_bits):
        found = [float(+value)]
    while len(found) < count:
        found.append(float(value - mp.fsum(found)))
    return found


with mp.workprec(1250):
    two_over_pi = int(mp.floor(2 / mp.pi * 2**1200))

CONSTANTS = {
    "TANH": (
        "(tanh(x) / x - 1) / z for z = x * x in [0, 1]",
        fit(lambda z: (mp.tanh(z**0.5) / z**0.5 - 1) / z, 0, 1, 8),
    ),
    "ERF": ("erf(x) / x - 1 for z = x * x in [0, 1]", fit(lambda z: mp.erf(z**0.5) / z**0.5 - 1, 0, 1, 7)),
    "LOG_ERFC": ("log(erfc(1 + t)) for t in [0, 3]", fit(lambda t: mp.log(mp.erfc(1 + t)), 0, 3, 9)),
    "ERFCX": ("(1 + 2 x) exp(x * x) erfc(x) for t = (x - 4) / (x + 4) in [-1, 1]", fit(scaled_erfc, -1, 1, 27)),
    "LN2": ("log(2); the first part times an exponent is exact", parts(mp.log(2), 2, 42)),
    "LN2_SINGLE": ("The same for float32", parts(mp.log(2), 2, 15)),
    "LOG2_E": ("1 / log(2)", parts(1 / mp.log(2), 2)),
    "LOG10_E": ("1 / log(10)", parts(1 / mp.log(10), 2)),
    "HALF_PI": ("pi / 2", parts(mp.pi / 2, 3)),
    "TWO_THIRDS": ("2 / 3", parts(mp.mpf(2) / 3, 2)),
}

print('"""Written by tools/fit_polynomials.py. A polynomial starts with its constant term; other tuples are sums."""')
for name, (meaning, numbers) in CONSTANTS.items():
    print(f"\n#: {meaning}\n{name} = (", *(f"    {each!r}," for each in numbers), ")", sep="\n")
digits = f"{two_over_pi:x}"
print("\n#: The first 1,200 bits of 2 / pi\nTWO_OVER_PI = int(")
print(*(f'    "{digits[i : i + 100]}"' for i in range(0, len(digits), 100)), sep="\n", end=",\n    16,\n)\n")
