"""Ten steps of the kinds that libraries' own tutorials teach, chosen before any tuning."""

from __future__ import annotations

from benchmarks.workloads import Workload

UPDATE = "opt.zero_grad()\nanswer.backward()\nopt.step()"
TUTORIALS = {
    "sac-update": Workload(
        """import copy
def mlp(inputs, outputs):
    hidden = nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(256, outputs)).to(device)
actor, q1, q2 = mlp(17, 12), mlp(23, 1), mlp(23, 1)
q1_old, q2_old = copy.deepcopy(q1), copy.deepcopy(q2)
actor_opt = torch.optim.Adam(actor.parameters(), 1e-6)
q_opt = torch.optim.Adam([*q1.parameters(), *q2.parameters()], 1e-6)
seen, later = torch.randn(2, 256, 17, device=device)
done, reward = torch.randn(256, 6, device=device), torch.randn(256, 1, device=device)
def act(seen):
    mean, spread = actor(seen).chunk(2, 1)
    policy = torch.distributions.Normal(mean, spread.clamp(-5, 2).exp())
    raw = policy.rsample()
    chance = policy.log_prob(raw) - (1 - raw.tanh().square() + 1e-6).log()
    return torch.cat([seen, raw.tanh()], 1), chance.sum(1, keepdim=True)
""",
        """with torch.no_grad():
    pair, chance = act(later)
    goal = reward + 0.99 * (torch.min(q1_old(pair), q2_old(pair)) - 0.2 * chance)
pair = torch.cat([seen, done], 1)
q_loss = F.mse_loss(q1(pair), goal) + F.mse_loss(q2(pair), goal)
q_opt.zero_grad()
q_loss.backward()
q_opt.step()
pair, chance = act(seen)
answer = (0.2 * chance - torch.min(q1(pair), q2(pair))).mean()
actor_opt.zero_grad()
answer.backward()
actor_opt.step()""",
    ),
    "gru-cell": Workload(
        """class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(57, 128), nn.Linear(128, 18)
    def forward(self, letters):
        hidden = letters.new_zeros(letters.shape[1], 128)
        for letter in letters:
            hidden = self.cell(letter, hidden)
        return self.head(hidden)
model = Reader().to(device)
opt = torch.optim.SGD(model.parameters(), 1e-5)
x, y = torch.randn(20, 64, 57, device=device), torch.randint(18, (64,), device=device)
""",
        "answer = F.cross_entropy(model(x), y)\n" + UPDATE,
    ),
    "lora": Workload(
        """import peft, transformers
config = transformers.DistilBertConfig()
base = transformers.DistilBertForSequenceClassification(config)
adapters = peft.LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["q_lin", "v_lin"])
model = peft.get_peft_model(base, adapters).to(device).train()
opt = torch.optim.AdamW(model.parameters(), 1e-6)
x = torch.randint(1000, 30000, (8, 64), device=device)
batch = {"input_ids": x, "attention_mask": (x > 1500).long(), "labels": x[:, 0] % 2}
""",
        "answer = model(**batch).loss\n" + UPDATE,
    ),
    "t5-generate": Workload(
        """import transformers
config = transformers.T5Config(decoder_start_token_id=0)
model = transformers.T5ForConditionalGeneration(config).to(device).eval()
x = torch.randint(3, 32000, (2, 24), device=device)
""",
        "answer = model.generate(x, max_new_tokens=24, min_new_tokens=24)",
    ),
    "unet-train": Workload(
        """import diffusers
model = diffusers.UNet2DModel(
    32, block_out_channels=(32, 64), layers_per_block=1,
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
).to(device)
opt = torch.optim.AdamW(model.parameters(), 1e-6)
noisy, noise = torch.randn(2, 16, 3, 32, 32, device=device)
times = torch.randint(1000, (16,), device=device)
""",
        "answer = F.mse_loss(model(noisy, times).sample, noise)\n" + UPDATE,
    ),
    "detection": Workload(
        """import transformers
config = transformers.YolosConfig(
    hidden_size=192, num_attention_heads=3, intermediate_size=768, image_size=[512, 512]
)
model = transformers.YolosForObjectDetection(config).to(device).eval()
x = torch.randn(1, 3, 512, 512, device=device)
""",
        "with torch.no_grad():\n    answer = model(pixel_values=x).pred_boxes",
    ),
    "gcn": Workload(
        """from torch_geometric.nn import GCNConv
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = GCNConv(1433, 16, cached=True), GCNConv(16, 7, cached=True)
    def forward(self, x, edges):
        hidden = F.dropout(self.first(x, edges).relu(), training=self.training)
        return self.second(hidden, edges).log_softmax(1)
model = Net().to(device)
opt = torch.optim.Adam(model.parameters(), 1e-6, weight_decay=5e-4)
x, y = torch.rand(2708, 1433, device=device), torch.randint(7, (2708,), device=device)
edges, known = torch.randint(2708, (2, 10556), device=device), torch.arange(140, device=device)
""",
        "answer = F.nll_loss(model(x, edges)[known], y[known])\n" + UPDATE,
    ),
    "dcgan": Workload(
        """def stage(kind, inputs, outputs):
    return kind(inputs, outputs, 4, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.LeakyReLU(0.2)
up, down = nn.ConvTranspose2d, nn.Conv2d
maker = nn.Sequential(
    up(100, 128, 4), *stage(up, 128, 64), *stage(up, 64, 32), up(32, 3, 4, 2, 1), nn.Tanh()
).to(device)
judge = nn.Sequential(
    *stage(down, 3, 32), *stage(down, 32, 64), *stage(down, 64, 128), down(128, 1, 4), nn.Flatten(0)
).to(device)
maker_opt, judge_opt = (torch.optim.Adam(m.parameters(), 1e-6) for m in (maker, judge))
real, ones = torch.randn(64, 3, 32, 32, device=device), torch.ones(64, device=device)
surprise = F.binary_cross_entropy_with_logits
""",
        """fake = maker(torch.randn(64, 100, 1, 1, device=device))
judge_loss = surprise(judge(real), ones) + surprise(judge(fake.detach()), 1 - ones)
judge_opt.zero_grad()
judge_loss.backward()
judge_opt.step()
answer = surprise(judge(fake), ones)
maker_opt.zero_grad()
answer.backward()
maker_opt.step()""",
    ),
    "vae": Workload(
        """class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(784, 400), nn.ReLU(), nn.Linear(400, 40))
        self.decode = nn.Sequential(nn.Linear(20, 400), nn.ReLU(), nn.Linear(400, 784))
    def forward(self, x):
        mean, log_variance = self.encode(x).chunk(2, 1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        return self.decode(code).sigmoid(), mean, log_variance
model = VAE().to(device)
opt = torch.optim.Adam(model.parameters(), 1e-6)
x = torch.rand(128, 784, device=device)
""",
        """again, mean, log_variance = model(x)
apart = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
answer = F.binary_cross_entropy(again, x, reduction="sum") + apart
"""
        + UPDATE,
    ),
    "transformer-lm": Workload(
        """class Writer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(28782, 200), nn.Linear(200, 28782)
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(200, 2, 200, 0.2), 2)
    def forward(self, words):
        mask = nn.Transformer.generate_square_subsequent_mask(len(words), words.device)
        return self.head(self.layers(self.embed(words), mask, is_causal=True))
model = Writer().to(device)
opt = torch.optim.SGD(model.parameters(), 1e-5)
x, y = torch.randint(28782, (2, 35, 20), device=device)
""",
        """answer = F.cross_entropy(model(x).flatten(0, 1), y.flatten())
opt.zero_grad()
answer.backward()
nn.utils.clip_grad_norm_(model.parameters(), 0.5)
opt.step()""",
    ),
}
