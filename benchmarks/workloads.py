"""Cells as users type them, each with what an expert would write by hand for a GPU.

The experts' code shows what speed there is. It serves its one step and has no guards. It was written
for torch 2.11 and transformers 5.17. Weights are random, from configs.
"""

# ruff: noqa: E501 (the cells' own lines)
from __future__ import annotations

from dataclasses import dataclass, field, replace

START = "import torch, torch.nn.functional as F\nfrom torch import nn\ndevice = {device!r}\ntorch.manual_seed(0)\n"

GRAPHED = """
def graphed(function):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            function()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return lambda keep=function: (graph.replay(), result)[1]  # what the graph reads must outlive it
"""


@dataclass(frozen=True)
class Workload:
    setup: str
    step: str
    """It leaves its result in ``answer``."""
    expert: str | None = None
    """It runs after ``setup``, and defines ``step()``."""
    flags: dict[str, str] = field(default_factory=dict)

    def set_up_on(self, device: str) -> str:
        return START.format(device=device) + self.setup


def half(call: str) -> str:
    return f"""
fast = torch.compile(model.half())
@torch.no_grad()
def forward():
    return fast(x.half()){call}.float()
step = graphed(forward)
"""


def training(optimizer: str, loss: str, before: str = "") -> str:
    return f"""
{before}
opt = {optimizer}
@torch.compile
def loss_of():
    with torch.autocast(device, dtype=torch.bfloat16):
        return {loss}
def train():
    opt.zero_grad()
    loss = loss_of()
    loss.backward()
    opt.step()
    return loss.detach()
step = graphed(train)
"""


ADAMW = "torch.optim.AdamW(model.parameters(), 1e-6, fused=True, capturable=True)"
IMAGES = "x = torch.randn({}, 3, 224, 224, device=device)\n"

WORKLOADS = {
    "vit-timm": Workload(
        "import timm\nmodel = timm.create_model('vit_base_patch16_224').eval().to(device)\n"
        + IMAGES.format(64),
        "with torch.no_grad():\n    answer = model(x)",
        half(""),
        {"max_error": "1%"},
    ),
    "vit-transformers": Workload(
        "import transformers\n"
        "model = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000)).eval().to(device)\n"
        + IMAGES.format(64),
        "with torch.no_grad():\n    answer = model(x).logits",
        "import transformers.masking_utils as masks\nmasks.is_tracing = lambda *a, **k: False\n"
        + half(".logits"),
        {"max_error": "1%"},
    ),
    "bert-train": Workload(
        """import transformers
model = transformers.BertForSequenceClassification(transformers.BertConfig()).to(device).train()
opt = torch.optim.AdamW(model.parameters(), 1e-6)
x = torch.randint(1000, 30000, (16, 128), device=device)
y = torch.randint(2, (16,), device=device)
""",
        """opt.zero_grad()
with torch.autocast(device, dtype=torch.bfloat16):
    answer = model(x, labels=y).loss
answer.backward()
opt.step()""",
        training(ADAMW, "model(x, labels=y).loss"),
    ),
    "resnet50-train": Workload(
        """import timm
model = timm.create_model("resnet50").to(device).train()
opt = torch.optim.SGD(model.parameters(), 1e-6, momentum=0.9)
x = torch.randn(128, 3, 224, 224, device=device)
y = torch.randint(1000, (128,), device=device)
""",
        """opt.zero_grad()
with torch.autocast(device, dtype=torch.bfloat16):
    answer = F.cross_entropy(model(x), y)
answer.backward()
opt.step()""",
        training(
            "torch.optim.SGD(model.parameters(), 1e-6, momentum=0.9, fused=True)",
            "F.cross_entropy(model(x.to(memory_format=torch.channels_last)), y)",
            "torch.backends.cudnn.benchmark = True\nmodel.to(memory_format=torch.channels_last)",
        ),
    ),
    "gpt2-train": Workload(
        """import transformers
config = transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
model = transformers.GPT2LMHeadModel(config).to(device).train()
opt = torch.optim.AdamW(model.parameters(), 1e-6)
x = torch.randint(50257, (8, 1024), device=device)
""",
        """opt.zero_grad()
answer = model(x, labels=x).loss
answer.backward()
torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
opt.step()""",
        """
import transformers.masking_utils as masks
masks.is_tracing = lambda *a, **k: False
masks.find_packed_sequence_indices = lambda *a, **k: None
opt = """
        + ADAMW
        + """
@torch.compile
def loss_of():
    with torch.autocast(device, dtype=torch.bfloat16):
        hidden = model.transformer(x).last_hidden_state
        logits = F.linear(hidden, F.pad(model.lm_head.weight, (0, 0, 0, 47)))[..., :50257]
    return F.cross_entropy(logits.float().flatten(0, 1), F.pad(x[:, 1:], (0, 1), value=-100).flatten())
def train():
    opt.zero_grad()
    loss = loss_of()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
    return loss.detach()
step = graphed(train)
""",
        {"max_error": "3%"},
    ),
    "ppo-update": Workload(
        """def mlp(outputs):
    return nn.Sequential(nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))
class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic, self.spread = mlp(6), mlp(1), nn.Parameter(torch.zeros(6))
    def forward(self, seen, done):
        policy = torch.distributions.Normal(self.actor(seen), self.spread.exp())
        return policy.log_prob(done).sum(1), policy.entropy().sum(1), self.critic(seen).flatten()
agent = Agent().to(device)
opt = torch.optim.Adam(agent.parameters(), 1e-7)
seen, done = torch.randn(256, 17, device=device), torch.randn(256, 6, device=device)
before, advantage, returns = torch.randn(3, 256, device=device) - torch.tensor([[8.5], [0], [0]], device=device)
""",
        """chance, entropy, value = agent(seen, done)
ratio = (chance - before).exp()
scaled = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
gain = torch.min(scaled * ratio, scaled * ratio.clamp(0.8, 1.2)).mean()
answer = 0.25 * (value - returns).square().mean() - gain - 0.01 * entropy.mean()
opt.zero_grad()
answer.backward()
nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
opt.step()""",
        """
torch.distributions.Distribution.set_default_validate_args(False)
opt = torch.optim.Adam(agent.parameters(), 1e-7, fused=True, capturable=True)
@torch.compile
def loss_of():
    chance, entropy, value = agent(seen, done)
    ratio = (chance - before).exp()
    scaled = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    gain = torch.min(scaled * ratio, scaled * ratio.clamp(0.8, 1.2)).mean()
    return 0.25 * (value - returns).square().mean() - gain - 0.01 * entropy.mean()
def train():
    opt.zero_grad()
    loss = loss_of()
    loss.backward()
    nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
    opt.step()
    return loss.detach()
step = graphed(train)
""",
    ),
    "llama-generate": Workload(
        """import transformers
config = transformers.LlamaConfig(num_hidden_layers=16, hidden_size=2048, intermediate_size=8192,
    num_attention_heads=32, num_key_value_heads=8, vocab_size=128256, pad_token_id=0)
with torch.device(device):
    model = transformers.LlamaForCausalLM(config).bfloat16().eval()
x = torch.randint(1, 128256, (1, 16), device=device)
""",
        "answer = model.generate(x, max_new_tokens=64, min_new_tokens=64, do_sample=False)",
        """
torch.set_grad_enabled(False)
cache = transformers.StaticCache(config=config, max_cache_len=128)
text, token, at = x.new_zeros(1, 96), x.new_zeros(1, 1), x.new_zeros(1)
places, slots = torch.arange(16, device=device), torch.arange(128, device=device)
def logits(tokens, positions):
    mask = (slots <= positions[:, None])[None, None]
    return model(tokens, attention_mask=mask, position_ids=positions[None], past_key_values=cache, logits_to_keep=1).logits[:, -1]
def prefill():
    cache.reset()
    text[:, :16] = x
    token.copy_(logits(x, places).argmax(-1, keepdim=True))
    at.fill_(16)
    text.index_copy_(1, at, token)
@torch.compile(options={"coordinate_descent_tuning": True})
def decode():
    token.copy_(logits(token, at).argmax(-1, keepdim=True))
    at.add_(1)
    text.index_copy_(1, at, token)
first, rest = graphed(prefill), graphed(decode)
def step():
    first()
    for _ in range(63):
        rest()
    return text[:, :80]
""",
    ),
    "whisper-generate": Workload(
        """import transformers
config = transformers.WhisperConfig(d_model=768, encoder_layers=12, decoder_layers=12, encoder_attention_heads=12,
    decoder_attention_heads=12, encoder_ffn_dim=3072, decoder_ffn_dim=3072, begin_suppress_tokens=None)
model = transformers.WhisperForConditionalGeneration(config).to(device).half().eval()
x = torch.randn(1, 80, 3000, device=device).half()
""",
        "answer = model.generate(x, max_new_tokens=64, min_new_tokens=64, do_sample=False)",
        """
torch.set_grad_enabled(False)
cache = transformers.EncoderDecoderCache(transformers.StaticCache(config=config, max_cache_len=80),
    transformers.StaticCache(config=config, max_cache_len=1500))
text, token, at = (torch.zeros(shape, dtype=torch.long, device=device) for shape in ((1, 80), (1, 1), 1))
heard, slots = x.new_zeros(1, 1500, 768), torch.arange(80, device=device)
def advance():
    hidden = model.model.decoder(token, attention_mask=(slots <= at)[None, None, None], position_ids=at[None],
        encoder_hidden_states=heard, past_key_values=cache, use_cache=True).last_hidden_state
    token.copy_(model.proj_out(hidden[:, -1]).argmax(-1, keepdim=True))
    text.index_copy_(1, at, token)
    at.add_(1)
encode = torch.compile(model.model.encoder)
def prefill():
    cache.reset()
    heard.copy_(encode(x).last_hidden_state)
    token.fill_(config.decoder_start_token_id)
    at.zero_()
    advance()
first, rest = graphed(prefill), graphed(torch.compile(advance, options={"coordinate_descent_tuning": True}))
def step():
    first()
    for _ in range(63):
        rest()
    return text[:, :64]
""",
    ),
    "dit-pipeline": Workload(
        """import diffusers
with torch.device(device):
    transformer = diffusers.DiTTransformer2DModel(out_channels=8).half().eval()
    vae = diffusers.AutoencoderKL(down_block_types=("DownEncoderBlock2D",) * 4, up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512), layers_per_block=2).half().eval()
pipe = diffusers.DiTPipeline(transformer, vae, diffusers.DDIMScheduler()).to(device)
pipe.set_progress_bar_config(disable=True)
""",
        "answer = pipe([1], num_inference_steps=10, generator=torch.Generator(device).manual_seed(0), output_type='np').images",
        """
pipe.transformer.compile(mode="reduce-overhead")
pipe.vae.to(memory_format=torch.channels_last).decoder.compile()
step = lambda: pipe([1], num_inference_steps=10, generator=torch.Generator(device).manual_seed(0), output_type='np').images
""",
    ),
    "bert-requests": Workload(
        """import random, transformers
model = transformers.BertModel(transformers.BertConfig()).to(device).half().eval()
random.seed(0)
requests = [torch.randint(1000, 30000, (1, min(256, 4 + int(random.lognormvariate(3.5, 0.9)))), device=device) for _ in range(100)]
""",
        """vectors = []
with torch.no_grad():
    for ids in requests:
        vectors.append(model(ids).last_hidden_state[:, 0])
answer = torch.cat(vectors)""",
        """
torch.set_grad_enabled(False)
fast = torch.compile(lambda ids, mask: model(ids, attention_mask=mask[:, None, None]).last_hidden_state[:, 0], dynamic=True)
def bucket(size):
    ids, length = torch.zeros(1, size, dtype=torch.long, device=device), torch.ones(1, 1, dtype=torch.long, device=device)
    places = torch.arange(size, device=device)
    return ids, length, graphed(lambda: fast(ids, places < length))
buckets = {size: bucket(size) for size in (32, 64, 128, 256)}
def embed(request):
    count = request.shape[1]
    ids, length, replay = buckets[min(size for size in buckets if size >= count)]
    ids[:, :count] = request
    length.fill_(count)
    return replay().clone()
step = lambda: torch.cat([embed(request) for request in requests])
""",
    ),
}
LLAMA_TRAIN = Workload(
    """import transformers
config = transformers.LlamaConfig(num_hidden_layers=4, hidden_size=1024, intermediate_size=4096,
    num_attention_heads=16, num_key_value_heads=8, vocab_size=50304, pad_token_id=0)
model = transformers.LlamaForCausalLM(config).to(device)
opt = torch.optim.AdamW(model.parameters(), 1e-5)
x = torch.randint(32000, (8, 1024), device=device)
""",
    """opt.zero_grad()
with torch.autocast(device, dtype=torch.bfloat16):
    logits = model(x, use_cache=False).logits
    answer = F.cross_entropy(logits.float().flatten(0, 1), x.flatten())
answer.backward()
opt.step()""",
)
VARIATIONS = {
    "llama-quantized": replace(WORKLOADS["llama-generate"], flags={"max_error": "12%"}),
    "llama-train": LLAMA_TRAIN,
    "llama-train-half-memory": replace(LLAMA_TRAIN, flags={"max_memory": "50%"}),
}
"""Cells that run only when they are named."""
