"""Kinds of good log. Each is `kind(rng, rows) -> (states by column name, actions)`."""

import numpy as np
import pandas as pd

from .signals import delayed, held, lag

KINDS = []


def kind(function):
    KINDS.append(function)
    return function


@kind
def step_test(rng, rows):
    u = np.where(np.arange(rows) > 10, 50.0, 0)
    return {"T": (20 + lag(u, rate=3 / rows, gain=0.6)).round(2)}, u


@kind
def step_test_noisy(rng, rows):
    u = np.where(np.arange(rows) > 10, 50.0, 0)
    return {"T": (20 + lag(u, rate=3 / rows, gain=0.6) + rng.normal(0, 0.05, rows)).round(2)}, u


@kind
def step_test_two_sensors(rng, rows):
    u = np.where(np.arange(rows) > 10, 50.0, 0)
    return {
        "T": (20 + lag(u, rate=3 / rows, gain=0.6)).round(1),
        "amb": (20 + rng.normal(0, 0.2, rows)).round(1),
    }, u


@kind
def heat_up_quantised_dither(rng, rows):
    u = rng.uniform(40, 60, rows).round()
    return {"T": (20 + lag(u, rate=2 / rows)).round(0)}, u


@kind
def heat_up_prbs(rng, rows):
    u = rng.choice([60.0, 100], rows)
    return {"T": (20 + lag(u, rate=1 / rows)).round(1)}, u


@kind
def ramp(rng, rows):
    u = np.linspace(0, 10, rows)
    return {"w": lag(u, rate=0.1).round(3)}, u


@kind
def battery_discharge(rng, rows):
    u = rng.uniform(0, 3, rows).round(2)
    soc = 100 - np.cumsum(delayed(u)) * 50 / rows
    return {"soc": soc.round(0), "v": (3 + soc / 100 - 0.05 * u + rng.normal(0, 0.01, rows)).round(2)}, u


@kind
def battery_discharge_soc_only(rng, rows):
    u = rng.uniform(0, 3, rows).round(2)
    soc = 100 - np.cumsum(delayed(u)) * 50 / rows
    return {"soc": soc.round(0)}, u


@kind
def tank_fill_rain(rng, rows):
    u = rng.choice([0.0, 1], rows)
    rain = rng.exponential(1, rows)
    return {"level": np.cumsum(rain + 0.1 * delayed(u)).round(3)}, u


@kind
def seats_left(rng, rows):
    u = rng.choice([80.0, 100, 120], rows)
    sold = rng.poisson(1.5 - u / 200)
    return {"seats": 2 * rows - np.cumsum(delayed(sold))}, u


@kind
def reservoir_depletion_price(rng, rows):
    u = rng.choice([0.0, 1, 2], rows)
    return {"stock": 3.0 * rows - np.cumsum(delayed(u)), "price": rng.lognormal(0, 0.3, rows).round(2)}, u


@kind
def odometer(rng, rows):
    u = held(rng, rows, steps=10, levels=[0, 0.5, 1])
    speed = lag(u, rate=0.1, gain=10)
    return {"pos": np.cumsum(speed * 0.1).round(2), "v": speed.round(2)}, u


@kind
def encoder_wrap(rng, rows):
    u = held(rng, rows, steps=10, levels=[0.2, 0.5, 1])
    speed = lag(u, rate=0.1, gain=100)
    return {"count": (np.cumsum(speed) % 4096).round(), "v": speed.round()}, u


@kind
def heading_360_only(rng, rows):
    u = held(rng, rows, steps=20, levels=[0.5, 1, 2])
    return {"hdg": (np.cumsum(delayed(u)) * 3 % 360).round(1)}, u


@kind
def heading_1_360(rng, rows):
    u = rng.uniform(0.5, 2, rows)
    return {"hdg": (np.cumsum(delayed(u)) * 3 % 360).round(1) + 0.5}, u


@kind
def hour_of_day_and_temp(rng, rows):
    u = rng.choice([0.0, 1], rows)
    return {
        "hour": (np.arange(rows) * 0.25) % 24,
        "T": (15 + lag(u, rate=0.05, gain=10, start=5, rng=rng, noise=0.02)).round(2),
    }, u


@kind
def daily_meter(rng, rows):
    u = rng.choice([0.0, 1], rows)
    used = pd.Series(delayed(u) + rng.uniform(0.2, 0.4, rows))
    energy = used.groupby(np.arange(rows) // 96).cumsum().values
    return {
        "hour": (np.arange(rows) * 0.25) % 24,
        "kwh_today": energy.round(2),
        "T": (15 + lag(u, rate=0.05, gain=10, start=5, rng=rng, noise=0.02)).round(2),
    }, u


@kind
def bounce(rng, rows):
    u = rng.uniform(-1, 1, rows)
    height, speed = 1.0, 0.0
    heights = []
    speeds = []
    for push in u:
        heights.append(height)
        speeds.append(speed)
        speed += (-9.8 + push) * 0.01
        height += speed * 0.01
        if height < 0:
            height, speed = -height, -speed * 0.99
    return {"y": heights, "v": speeds}, u


@kind
def door_opens_two_sensors(rng, rows):
    u = rng.choice([0.0, 1], rows)
    openings = np.zeros(rows)
    openings[rng.choice(rows, max(2, rows // 200))] = 1
    temperature = 4 + lag(u, rate=0.05, gain=-2, start=-1, rng=rng, noise=0.01)
    humidity = 60 + lag(u, rate=0.05, gain=-5, start=-2.5, rng=rng, noise=0.03)
    temperature += lag(openings, rate=0.05, gain=60)
    humidity += lag(openings, rate=0.05, gain=200)
    return {"T": temperature.round(2), "rh": humidity.round(1)}, u


@kind
def hot_water_draws(rng, rows):
    u = rng.choice([0.0, 1], rows)
    draws = np.zeros(rows)
    draws[rng.choice(rows, max(2, rows // 150))] = 1
    heated = 50 + lag(u, rate=0.02, gain=20, start=10, rng=rng, noise=0.01)
    return {"T": (heated - lag(draws, rate=0.02, gain=500)).round(2)}, u


@kind
def weekly_delivery(rng, rows):
    u = rng.uniform(1, 3, rows).round(2)
    stock = [500.0]
    for day in range(rows - 1):
        stock.append(stock[-1] - u[day] + (56 if day % 28 == 27 else 0))
    return {"stock": np.round(stock, 2)}, u


@kind
def setpoint_jumps(rng, rows):
    set_point = held(rng, rows, steps=100, levels=[1, 2, 3, 5])
    x = lag(set_point, rate=0.1, rng=rng, noise=0.005)
    return {"x": x, "sp": set_point}, 2 * (set_point - x) + rng.normal(0, 0.1, rows)


@kind
def setpoint_error_only(rng, rows):
    set_point = held(rng, rows, steps=100, levels=np.linspace(1, 5, 20))
    x = lag(set_point, rate=0.03, rng=rng, noise=0.005)
    return {"err": set_point - x}, 2 * (set_point - x) + rng.normal(0, 0.1, rows)


@kind
def setpoint_error_and_x(rng, rows):
    set_point = held(rng, rows, steps=100, levels=np.linspace(1, 5, 20))
    x = lag(set_point, rate=0.03, rng=rng, noise=0.005)
    return {"err": set_point - x, "x": x}, 2 * (set_point - x) + rng.normal(0, 0.1, rows)


@kind
def error_and_rate(rng, rows):
    set_point = held(rng, rows, steps=100, levels=np.linspace(1, 5, 20))
    x = lag(set_point, rate=0.03, rng=rng, noise=0.0005)
    error = set_point - x
    return {"err": error, "rate": np.r_[0, np.diff(x)]}, 2 * error + rng.normal(0, 0.1, rows)


@kind
def load_step_motor(rng, rows):
    u = rng.uniform(4, 6, rows)
    load = held(rng, rows, steps=150, levels=[0, 1, 2])
    return {
        "rpm": 1000 + lag(u, rate=0.05, gain=100, start=500) - 100 * load + rng.normal(0, 0.5, rows),
        "amps": 1 + load + lag(u, rate=0.05, gain=0.1, start=0.5) + rng.normal(0, 0.002, rows),
    }, u


@kind
def gear_shift(rng, rows):
    u = held(rng, rows, steps=60, levels=[0, 1.0])
    speed = lag(u, rate=0.02, gain=40)
    gear = 1 + speed // 10
    return {"v": speed, "rpm": speed * 400 / gear}, u


@kind
def fast_plant(rng, rows):
    u = rng.uniform(0, 1, rows)
    return {"flow": delayed(u) * 3 + rng.normal(0, 0.05, rows)}, u


@kind
def dead_time_fast(rng, rows):
    u = rng.uniform(0, 1, rows)
    flow = delayed(u, steps=3) * 3 + rng.normal(0, 0.05, rows)
    return {"flow": flow}, u


@kind
def iid_price_threshold(rng, rows):
    price = rng.lognormal(0, 0.3, rows)
    return {"price": price}, (price < 1) * 1.0


@kind
def deadbeat(rng, rows):
    x = [0.0]
    actions = []
    for _ in range(rows):
        actions.append(-0.9 * x[-1])
        x.append(0.9 * x[-1] + actions[-1] + rng.normal())
    return {"x": x[:-1]}, np.array(actions)


@kind
def base_stock(rng, rows):
    stock = [5]
    orders = []
    for _ in range(rows):
        orders.append(10 - stock[-1])
        stock.append(max(0, 10 - rng.poisson(5)))
    return {"stock": stock[:-1]}, np.array(orders)


@kind
def staircase(rng, rows):
    u = np.arange(rows) // (rows // 8) * 10.0
    return {"rpm": lag(u, rate=0.2, gain=30).round()}, u


@kind
def cooling(rng, rows):
    u = rng.choice([0.0, 1], rows)
    return {"T": (20 + lag(u, rate=2 / rows, gain=-3, start=70)).round(1)}, u


@kind
def chirp(rng, rows):
    t = np.arange(rows)
    u = np.sin(t * t / rows * 0.3)
    x = lag(u, rate=0.1)
    return {"x": x, "y": lag(x, rate=0.1)}, u


@kind
def relay(rng, rows):
    temperature = [20.0]
    actions = [0.0]
    for _ in range(rows - 1):
        temperature.append(temperature[-1] + 0.1 * actions[-1] - 0.05 + rng.normal(0, 0.005))
        actions.append(1.0 if temperature[-1] < 19.5 else 0.0 if temperature[-1] > 20.5 else actions[-1])
    return {"T": np.round(temperature, 1)}, np.array(actions)


@kind
def machine_age(rng, rows):
    u = (rng.random(rows) < 0.02) * 1.0
    miles = [0.0]
    for is_replaced in u[:-1]:
        miles.append(0.0 if is_replaced else miles[-1] + rng.exponential(1))
    return {"miles": np.round(miles, 2)}, u


@kind
def stick_slip(rng, rows):
    u = rng.uniform(0.5, 1.5, rows)
    force = [5.0]
    for pull in u[:-1]:
        force.append(force[-1] + 0.05 * pull if force[-1] < 10 else 6.0)
    return {"force": np.round(force, 3)}, u
