"""Car on the hill from uniform samples, over its 289 customary starts."""

import harness

import torchrl_fe as fe

OPTIMUM = 0.3568  # by search with an accurate integrator
SIZES = [1000, 4000, 16_000, 64_000, 256_000]


def main(device, seeds=range(3)):
    car = fe.systems.car_on_the_hill()

    def score(size, seed, method):
        policy = fe.fit_vrl(car.sample(size, seed, device), gamma=car.gamma, method=method)
        return float(fe.rollout(policy, car.step, car.starts, 150, car.gamma).returns.mean())

    curves = {
        m: (SIZES, [[score(size, seed, m) for size in SIZES] for seed in seeds]) for m in ("default", "paper")
    }
    curves["optimum"] = SIZES, [[OPTIMUM] * len(SIZES)]
    harness.draw(
        "car_on_the_hill", [("Car on the hill", "transitions", "mean return", curves, ("log", "linear"))]
    )
    harness.record("car_on_the_hill", device, harness.summary(curves))


if __name__ == "__main__":
    main(harness.parser(__doc__).parse_args().device)
