"""Other batch learners, each giving a function from states to places in the action set."""

import numpy as np
import torch

import torchrl_fe as fe
from torchrl_fe.policies.files import common_settings
from torchrl_fe.support.discounting import Discount

GAMMA = 0.99


def extra_trees(data, columns, seed, iterations=100, gamma=GAMMA):
    """Fitted Q iteration (Ernst, Geurts and Wehenkel 2005), with one forest for each action."""
    from sklearn.ensemble import ExtraTreesRegressor

    x, rewards, y, going_on = (
        field.cpu().numpy() for field in (data.states, data.rewards, data.next_states, ~data.terminated)
    )
    options = {
        "n_estimators": 20,
        "min_samples_leaf": 2,
        "n_jobs": torch.get_num_threads(),
        "random_state": seed,
    }
    forests, targets = [ExtraTreesRegressor(**options) for _ in range(columns.max() + 1)], rewards

    def q_values(states):
        return np.stack([forest.predict(states) for forest in forests], 1)

    for _ in range(iterations):
        for action, forest in enumerate(forests):
            forest.fit(x[columns == action], targets[columns == action])
        targets = rewards + gamma * going_on * q_values(y).max(1)
    for forest in forests:
        forest.n_jobs = 1  # threads only slow down the small batches of acting
    return lambda states: q_values(states).argmax(1)


def plain_clone(data, columns, seed):
    """Behaviour cloning by a forest."""
    from sklearn.ensemble import ExtraTreesClassifier

    forest = ExtraTreesClassifier(50, min_samples_leaf=5, random_state=seed)
    return forest.fit(data.states.cpu().numpy(), columns).predict


def d3rlpy_learner(name):
    def learn(data, columns, seed, steps=10_000):
        import d3rlpy

        d3rlpy.seed(seed)
        ends, terminated = np.diff(data.episodes.cpu().numpy(), append=-1) != 0, data.terminated.cpu().numpy()
        fields = (
            data.states.cpu().numpy(),
            columns,
            data.rewards.cpu().numpy(),
            terminated,
            ends & ~terminated,
        )
        dataset = d3rlpy.dataset.MDPDataset(*fields)
        scaler = d3rlpy.preprocessing.StandardObservationScaler()
        config = getattr(d3rlpy.algos, name)(
            gamma=GAMMA, learning_rate=1e-3, target_update_interval=100, observation_scaler=scaler
        )
        learner = config.create(device=data.device.type == "cuda")
        learner.fit(
            dataset, steps, steps, logger_adapter=d3rlpy.logging.NoopAdapterFactory(), show_progress=False
        )
        return learner.predict

    return learn


PEERS = {
    "Extra-Trees": extra_trees,
    "CQL": d3rlpy_learner("DiscreteCQLConfig"),
    "DQN": d3rlpy_learner("DQNConfig"),
}


class AsPolicy(fe.Policy):
    """What `fe.evaluate` needs of a policy."""

    def __init__(self, choose, actions, dimension):
        tensors = {"actions": actions.cpu(), "bounds": torch.zeros(3, dimension)}
        super().__init__(tensors, common_settings(Discount.of(GAMMA), None, None), {})
        self.choose = choose

    def act(self, x, t=0):
        return self.actions[self.choose(x.cpu().numpy())]
