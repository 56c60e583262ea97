"""Healthy runs whose loss is a surrogate, which may rise while the model improves. Each is a function of a seed."""

import collections
import copy
from functools import partial

import torch
from torch import nn
from torch.distributions import Categorical
from torch.nn import functional
from torch.optim import Adam

from benchmarks.recovery.runs import Task
from benchmarks.recovery.tasks import Fresh, mlp
from brain_core import Brain

STEPS = 600
CELLS = 12
DISCOUNT = 0.95
adam = partial(Adam, lr=3e-3)


def attempt(policy, batch):
    """Sample an answer of several symbols to each prompt. Return its log-probability, and 1 if all are right."""
    prompts, solutions = batch
    choices = Categorical(logits=policy(prompts).unflatten(-1, (solutions.shape[-1], -1)))
    answers = choices.sample()
    return choices.log_prob(answers).sum(-1), (answers == solutions).all(-1).float()


def reinforce(seed):
    """One guess in 64 earns a reward, and there is no baseline. The loss is mostly 0, and rises as rewards come."""
    torch.manual_seed(seed)
    solutions = torch.randint(4, (4, 3))

    def draw(_):
        prompts = torch.randint(4, (16,))
        return torch.eye(4)[prompts], solutions[prompts]

    def loss(policy, batch):
        log_probabilities, rewards = attempt(policy, batch)
        return -(rewards * log_probabilities).mean()

    return Task({"model": nn.Linear(4, 12, bias=False)}, partial(Adam, lr=0.02), Fresh(draw, STEPS), {"loss": loss})


def group_relative(seed):
    """Eight answers to a prompt are scored against each other. The loss is negative until all are right, then 0."""
    torch.manual_seed(seed)
    solutions = torch.randint(4, (8, 1))

    def draw(_):
        prompts = torch.randint(8, (16, 1)).expand(16, 8)
        return torch.eye(8)[prompts], solutions[prompts]

    def loss(policy, batch):
        log_probabilities, rewards = attempt(policy, batch)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        return -(advantages * log_probabilities).mean()

    return Task({"model": mlp(8, 4, nn.Tanh)}, adam, Fresh(draw, STEPS), {"loss": loss})


class Corridor:
    """Walkers step back or on, and sometimes slip. Leaving the last cell earns 1, and leads to the first half."""

    def __init__(self, walkers):
        self.cells = torch.randint(CELLS // 2, (walkers,))

    def observe(self):
        return functional.one_hot(self.cells, CELLS).float()

    def step(self, actions):
        moves = torch.where(torch.rand(actions.shape) < 0.1, 1 - actions, actions)
        cells = (self.cells + 2 * moves - 1).clamp(min=0)
        arrived = cells == CELLS
        self.cells = torch.where(arrived, torch.randint(CELLS // 2, cells.shape), cells)
        return arrived.float()


def agent(outputs):
    """A network whose last layer starts at 0, so that it prefers no action and expects no reward."""
    model = mlp(CELLS, outputs)
    nn.init.zeros_(model[-1].weight)
    nn.init.zeros_(model[-1].bias)
    return model


def judge(model, states):
    """The policy and the value in each state."""
    outputs = model(states)
    return Categorical(logits=outputs[..., :2]), outputs[..., 2]


class ActorCritic(Brain):
    def compute_forward(self, batch, stage):
        corridor = self.hparams.corridor
        policy, values = judge(self.modules.model, corridor.observe())
        actions = policy.sample()
        rewards = corridor.step(actions)
        with torch.no_grad():
            returns = rewards + DISCOUNT * self.modules.model(corridor.observe())[:, 2]
        return policy.log_prob(actions), returns - values

    def compute_objectives(self, predictions, batch, stage):
        log_probabilities, advantages = predictions
        return (advantages.square() / 2 - advantages.detach() * log_probabilities).mean()


def actor_critic(seed):
    """It acts inside the forward pass, and its batches are mere ticks. The loss wanders around 0, with both signs."""
    torch.manual_seed(seed)
    hparams = {"corridor": Corridor(32)}
    return Task({"model": agent(3)}, adam, torch.zeros(STEPS, 1), hparams, brain_class=ActorCritic)


class Rollouts(torch.utils.data.IterableDataset):
    """An epoch is one rollout of the present policy, gone through three times in four batches."""

    def __init__(self, model):
        self.model = model
        self.corridor = Corridor(16)

    @torch.no_grad()
    def collect(self):
        steps = []
        for _ in range(16):
            states = self.corridor.observe()
            policy, values = judge(self.model, states)
            actions = policy.sample()
            steps.append((states, actions, policy.log_prob(actions), values, self.corridor.step(actions)))
        states, actions, log_probabilities, values, rewards = map(torch.stack, zip(*steps, strict=True))
        returns = torch.empty_like(rewards)
        later = judge(self.model, self.corridor.observe())[1]
        for index in reversed(range(len(rewards))):
            later = rewards[index] + DISCOUNT * later
            returns[index] = later
        return [each.flatten(0, 1) for each in (states, actions, log_probabilities, returns - values, returns)]

    def __iter__(self):
        rollout = self.collect()
        for _ in range(3):
            for chosen in torch.randperm(len(rollout[0])).chunk(4):
                yield [each[chosen] for each in rollout]


def clipped_objective(model, batch):
    states, actions, old_log_probabilities, advantages, returns = batch
    policy, values = judge(model, states)
    ratios = (policy.log_prob(actions) - old_log_probabilities).exp()
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    gain = torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).mean()
    return functional.mse_loss(values, returns) / 2 - gain - 0.01 * policy.entropy().mean()


def ppo(seed):
    """The actions come with the data. The value loss grows with the returns, and jumps at each new rollout."""
    torch.manual_seed(seed)
    model = agent(3)
    return Task({"model": model}, partial(Adam, lr=1e-3), Rollouts(model), {"loss": clipped_objective}, epochs=35)


class QLearner(Brain):
    @torch.no_grad()
    def on_fit_batch_start(self, batch, should_step):
        corridor = self.hparams.corridor
        states = corridor.observe()
        explores = torch.rand(len(states)) < max(1 - self.global_step / 400, 0.1)
        actions = torch.where(explores, torch.randint(2, explores.shape), self.modules.model(states).argmax(1))
        rewards = corridor.step(actions)
        self.hparams.replay.append((states, actions, rewards, corridor.observe()))

    def compute_forward(self, batch, stage):
        replay = self.hparams.replay
        chosen = [replay[index] for index in torch.randint(len(replay), (4,)).tolist()]
        states, actions, rewards, following = map(torch.cat, zip(*chosen, strict=True))
        with torch.no_grad():
            target = self.modules.target if "target" in self.modules else self.modules.model
            returns = rewards + DISCOUNT * target(following).amax(1)
        return self.modules.model(states).gather(1, actions[:, None]).squeeze(1), returns

    def compute_objectives(self, predictions, batch, stage):
        return functional.smooth_l1_loss(*predictions)

    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        if "target" in self.modules and self.global_step % 25 == 0:
            self.modules.target.load_state_dict(self.modules.model.state_dict())


def q_learning(seed, target_network):
    """The loss is 0 until the first reward. Then the values grow, and their errors with them."""
    torch.manual_seed(seed)
    modules = {"model": agent(2)}
    if target_network:
        modules["target"] = copy.deepcopy(modules["model"]).requires_grad_(False)
    hparams = {"corridor": Corridor(16), "replay": collections.deque(maxlen=200)}
    return Task(modules, adam, torch.zeros(STEPS, 1), hparams, brain_class=QLearner)


def ring(_):
    """Points from eight Gaussians on a ring."""
    angle = torch.randint(8, (64,)) * torch.pi / 4
    return 2 * torch.stack([angle.cos(), angle.sin()], 1) + 0.1 * torch.randn(64, 2)


class WassersteinGan(Brain):
    def init_optimizers(self):
        self.optimizers_dict = {name: self.opt_class(module.parameters()) for name, module in self.modules.items()}

    def fit_batch(self, real):
        critic = self.modules.critic
        fake = self.modules.generator(torch.randn(len(real), 4))
        between = torch.lerp(real, fake.detach(), torch.rand(len(real), 1)).requires_grad_()
        (slopes,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        penalty = (slopes.norm(dim=1) - 1).square().mean()
        loss = critic(fake.detach()).mean() - critic(real).mean() + 0.1 * penalty
        self.backward(loss)
        self.optimizers_step("critic")
        if self.global_step % 5 == 0:
            self.backward(-critic(fake).mean())
            self.optimizers_dict["critic"].zero_grad()
            self.optimizers_step("generator")
        return loss.detach()


def wasserstein_gan(seed):
    """The critic's loss falls far below 0, and climbs back as the generator learns. The generator's loss drifts."""
    torch.manual_seed(seed)
    modules = {"generator": mlp(4, 2), "critic": mlp(2, 1)}
    opt_class = partial(Adam, lr=2e-3, betas=(0.5, 0.9))
    return Task(modules, opt_class, Fresh(ring, STEPS), {}, brain_class=WassersteinGan)


def diffusion(seed):
    """Each batch has one level of noise, and its loss tells more about that level than about the model."""
    torch.manual_seed(seed)

    def loss(model, points):
        angle = (torch.rand(()) * torch.pi / 2).expand(len(points), 1)
        noise = torch.randn_like(points)
        noisy = angle.cos() * points + angle.sin() * noise
        return functional.mse_loss(model(torch.cat([noisy, angle.cos(), angle.sin()], 1)), noise)

    return Task({"model": mlp(4, 2, nn.SiLU)}, adam, Fresh(ring, 800), {"loss": loss})


class SelfDistiller(Brain):
    def compute_forward(self, batch, stage):
        with torch.no_grad():
            targets = self.modules.teacher(batch[1])
        return self.modules.student(batch[0]), targets

    def compute_objectives(self, predictions, batch, stage):
        scores, targets = predictions
        temperature = 0.04 + 0.06 * min(self.global_step / STEPS, 1.0)
        return functional.cross_entropy(scores / 0.1, ((targets - targets.mean(0)) / temperature).softmax(1))

    @torch.no_grad()
    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        for average, weight in zip(self.modules.teacher.parameters(), self.modules.student.parameters(), strict=True):
            average.lerp_(weight, 0.05)


class Prototypes(nn.Linear):
    """The cosine between the input and each row of the weight."""

    def forward(self, inputs):
        return functional.linear(functional.normalize(inputs), functional.normalize(self.weight))


def self_distillation(seed):
    """A student matches its own average on another view. The loss climbs as the teacher's temperature warms up."""
    torch.manual_seed(seed)
    centres = torch.randn(8, 8)

    def draw(_):
        content = centres[torch.randint(8, (64,))] + 0.3 * torch.randn(64, 8)
        return [torch.cat([content, 2 * torch.randn(64, 8)], 1) for _ in range(2)]

    student = nn.Sequential(mlp(16, 16), Prototypes(16, 32, bias=False))
    modules = {"student": student, "teacher": copy.deepcopy(student).requires_grad_(False)}
    return Task(modules, adam, Fresh(draw, STEPS), {}, brain_class=SelfDistiller)


HEALTHY = {
    "REINFORCE, sparse rewards": reinforce,
    "group-relative policy gradient": group_relative,
    "actor-critic": actor_critic,
    "PPO": ppo,
    "Q-learning": partial(q_learning, target_network=False),
    "Q-learning, target network": partial(q_learning, target_network=True),
    "GAN, gradient penalty": wasserstein_gan,
    "diffusion": diffusion,
    "self-distillation": self_distillation,
}
