"""Learn to balance Gymnasium's CartPole, in a loop that survives being killed.

Each iteration plays some episodes on the CPU, then improves the policy by PPO's clipped objective,
on a GPU if there is one. Run it again, with another GPU or none, and it goes on where it was.

    python examples/cartpole.py --checkpoints cartpole/ --iterations 40 --every 10s
"""

import argparse

import gymnasium
import numpy as np
import torch

import trimtab as tt

EPISODES = 16
DISCOUNT = 0.98
#: The steps of gradient descent on each batch, and how far they may move an action's probability.
EPOCHS = 8
CLIP = 0.2

Batch = dict[str, torch.Tensor]


@tt.task(on="cpu")
@torch.no_grad()
def collect(policy: torch.nn.Module, seed: int) -> Batch:
    """Play whole episodes side by side, so that no environment has to be saved."""
    games = gymnasium.make_vec("CartPole-v1", EPISODES)
    observations, _ = games.reset(seed=seed)
    dice = torch.Generator().manual_seed(seed)
    playing, steps = np.ones(EPISODES, bool), []
    while playing.any():
        seen = torch.tensor(observations)
        actions = torch.multinomial(policy(seen).softmax(-1), 1, generator=dice)
        observations, rewards, fallen, timed_out, _ = games.step(actions[:, 0].numpy())
        steps.append((seen, actions, torch.tensor(rewards * playing), torch.tensor(playing)))
        playing = playing & ~(fallen | timed_out)
    games.close()
    seen, actions, returns, played = map(torch.stack, zip(*steps, strict=True))
    for step in reversed(range(len(returns) - 1)):
        returns[step] += DISCOUNT * returns[step + 1]
    # An action is good if its episode went on better than the others did from the same step.
    baseline = returns.sum(1, keepdim=True) / played.sum(1, keepdim=True)
    advantages = (returns - baseline).float()
    return {"seen": seen[played], "actions": actions[played], "advantages": advantages[played]}


@tt.task(updates=("policy", "optimizer"))
def learn(policy: torch.nn.Module, optimizer: torch.optim.Optimizer, batch: Batch) -> str:
    def log_probabilities() -> torch.Tensor:
        return policy(batch["seen"]).log_softmax(-1).gather(1, batch["actions"])[:, 0]

    before = log_probabilities().detach()
    advantages = batch["advantages"] / (batch["advantages"].std() + 1)
    for _ in range(EPOCHS):
        ratio = (log_probabilities() - before).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
        optimizer.zero_grad()
        (-gain.mean()).backward()
        optimizer.step()
    return tt.device()


def train(checkpoints: str, iterations: int, every: str) -> list[float]:
    """Each iteration's mean return, those of earlier runs included."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2))
    policy, optimizer = tt.data(model), tt.data(torch.optim.Adam(model.parameters(), lr=0.005))
    seeds, returns = np.random.default_rng(0), []
    state = {"policy": policy, "optimizer": optimizer, "seeds": seeds, "returns": returns}
    # So small a model is quicker on the CPU, which is where trimtab would otherwise keep it.
    improve = learn.options(on="gpu" if torch.cuda.is_available() else "cpu")
    device = None
    for iteration in tt.resumable(range(iterations), checkpoints, every, state):
        if device is None:
            print(f"starting from iteration {iteration}", flush=True)
        batch = collect(policy, int(seeds.integers(1 << 31)))
        device = improve(policy, optimizer, batch)
        returns.append(len(batch["seen"]) / EPISODES)  # Each step earns 1.
        print(f"iteration {iteration}: return {returns[-1]:.1f}, learned on {device}", flush=True)
    return returns


def main() -> None:
    parser = argparse.ArgumentParser(description="Learn CartPole, resuming if cut off.")
    parser.add_argument("--checkpoints", metavar="FOLDER", default="cartpole-checkpoints")
    parser.add_argument("--iterations", type=int, default=40)
    parser.add_argument("--every", default="10s", help="the time between checkpoints")
    options = parser.parse_args()
    if options.iterations < 1:
        parser.error("--iterations must be at least 1")
    returns = train(options.checkpoints, options.iterations, options.every)
    print(f"finished {len(returns)} iterations: return {returns[0]:.1f} -> {returns[-1]:.1f}")


if __name__ == "__main__":
    main()
