"""LoRA: against PEFT, the same bits in any company, and what is refused."""

import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from minivllm.errors import RequestError
from tests.support import gguf_files, gguf_hybrids, tiny
from tests.support.adapters import Engine, logprob_error, save_adapter
from tests.support.engine import oracle

PROMPTS = [tiny.ids(length, seed=length) for length in (37, 10, 45, 1, 19)]
KINDS = ["gpt2", "phi", "phi3", "gemma4_text", "qwen3_next", "lfm2", "granitemoehybrid"]
FAMILIES = {kind: {"kind": kind} for kind in KINDS}
FAMILIES["keys as values"] = {"kind": "gemma4_text"} | tiny.GEMMA4_MIXTURE
OPTIONS = [
    {"r": 19, "use_rslora": True},
    {"rank_pattern": {"k_proj": 2, r"layers\.1\..*up_proj": 33}, "alpha_pattern": {"v_proj": 20}},
    {"target_modules": ["q_proj", "v_proj", "up_proj"], "layers_to_transform": 1},
    {"target_modules": r".*0\.mlp\.(gate|down)_proj"},
]
QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Its folder, and PEFT's model for each adapter in it."""
    folder = tiny.build(tmp_path_factory.mktemp("llama"))
    base, adapters = oracle(folder), tmp_path_factory.mktemp("adapters")
    names = [adapters / f"adapter{seed}" for seed in range(len(OPTIONS))]
    return folder, {n: save_adapter(base, n, i, **OPTIONS[i]) for i, n in enumerate(names)}


@pytest.fixture(scope="module")
def engine(llama):
    return Engine(llama[0])


def assert_matches_peft(engine, base, folder, tolerance=0.002, **config):
    adapted = save_adapter(base, folder / "adapter", **config)
    slot, prompt = engine.load(folder / "adapter"), PROMPTS[0]
    plain, ours = engine.logits([(prompt, 0), (prompt, slot)])
    assert logprob_error(base, prompt, plain) < tolerance
    assert logprob_error(adapted, prompt, ours) < tolerance
    assert logprob_error(adapted, prompt, plain) > 3 * tolerance


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_adapters_with_each_option_share_steps_with_the_base(llama, backend):
    folder, adapters = llama
    engine = Engine(folder, backend=backend)
    slots = [*map(engine.load, adapters), 0]
    results = engine.logits(list(zip(PROMPTS, slots, strict=True)))
    for each in zip([*adapters.values(), oracle(folder)], PROMPTS, results, strict=True):
        assert logprob_error(*each) < 0.002


@pytest.mark.parametrize("family", FAMILIES)
def test_each_way_of_fusing_modules(family, tmp_path):
    folder = tiny.build(tmp_path, **FAMILIES[family])
    # PEFT takes the names of a shared expert's modules for those of the routed experts too.
    config = {"target_modules": r".*attn\.\w*_proj\w*"} if family == "qwen3_next" else {}
    assert_matches_peft(Engine(folder), oracle(folder), tmp_path, **config)


@pytest.mark.parametrize(("backend", "tolerance"), [("auto", 0.5), ("reference", 0.03)])
def test_a_gguf_base_with_permuted_rows_and_parts_of_two_types(backend, tolerance, tmp_path):
    """The CPU rounds the activations of a quantized product to 8 bits."""
    folder, path = tiny.build(tmp_path, deviation=0.08, **gguf_files.WIDE), tmp_path / "model.gguf"
    base = gguf_files.convert(folder, path, gguf_files.Q4_K_M)
    assert_matches_peft(Engine(path, backend=backend), base, tmp_path, tolerance)


def test_a_gguf_base_whose_value_heads_are_in_another_order(tmp_path):
    base = gguf_hybrids.convert(tiny.build(tmp_path, "qwen3_5_text"), tmp_path / "model.gguf")
    assert_matches_peft(Engine(tmp_path / "model.gguf", precision="fp32"), base, tmp_path)


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")
def test_tensors_that_the_config_does_not_target_are_left_out(llama, engine, tmp_path):
    folder = shutil.copytree(next(iter(llama[1])), tmp_path / "narrowed")
    changes = {"target_modules": ["k_proj", "o_proj"], "layers_to_transform": [0]}
    tiny.edit_json(folder / "adapter_config.json", **changes)
    expected = peft.PeftModel.from_pretrained(oracle(llama[0]), folder)
    [logits] = engine.logits([(PROMPTS[0], engine.load(folder))])
    assert logprob_error(expected, PROMPTS[0], logits) < 0.002


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int4"])
def test_bits_depend_on_no_company_and_on_no_other_adapter(llama, precision):
    folder, adapters = llama
    lonely, crowded = (Engine(folder, precision=precision, threads=n) for n in (1, 3))
    alone = [lonely.logits([(PROMPTS[0], 0)], chunk=1)[0][-1]]  # before any adapter is loaded
    for path in reversed(adapters):
        alone.insert(0, lonely.logits([(PROMPTS[0], lonely.load(path))], chunk=1)[0][-1])
        lonely.adapters.unload(path.name)
    slots = [*map(crowded.load, adapters), 0, 1]
    together = crowded.logits([(PROMPTS[0], slot) for slot in slots], chunk=10)
    assert torch.equal(
        torch.stack([each[-1] for each in together]), torch.stack([*alone, alone[0]])
    )
    assert len({float(each[0]) for each in alone}) == len(alone)
    assert torch.equal(crowded.logits([(PROMPTS[0], 0)])[0][-1], alone[-1])


@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        ({"use_dora": True}, {}, "it has use_dora, and only plain LoRA"),
        ({"modules_to_save": ["lm_head"]}, {}, "it has modules_to_save"),
        ({"peft_type": "IA3"}, {}, "its peft_type is IA3"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights = pissa"),
        ({"r": "many"}, {}, r"adapter_config.json cannot be read: .* `\$.r`"),
        ({"r": 4}, {}, "but this model and rank 4 need"),
        ({"r": 513}, {}, "has rank 513, which must be from 1 to 512"),
        ({"rank_pattern": {"(": 3}}, {}, "is not a valid pattern"),
        ({"target_modules": ["wte"]}, {}, "it has no tensors for the modules"),
        ({}, {f"{QUERIES}.lora_A.weight": torch.ones(19, 9)}, r"lora_A is \[19, 9\], but"),
        ({}, {f"{QUERIES}.lora_B.weight": None}, "q_proj.lora_B is missing"),
        ({}, {f"{QUERIES}.lora_A.weight": torch.full((19, 54), torch.nan)}, "not finite"),
        ({}, {f"{QUERIES}.lora_A.weight": torch.ones(19, 54).int()}, "and not floats"),
        ({}, {f"{QUERIES}.base_layer.bias": torch.ones(60)}, "bias is not the lora_A or lora_B"),
        ({}, {"model.layers.7.mlp.up_proj.lora_A.weight": torch.ones(1)}, "7.mlp.up_proj is not"),
        ({}, None, "adapter_model.safetensors cannot be read"),
    ],
)
def test_a_refusal_names_the_adapter_and_the_cause(llama, engine, config, tensors, cause, tmp_path):
    good, expected = next(iter(llama[1].items()))
    slot, folder = engine.load(good), shutil.copytree(good, tmp_path / "odd")
    tiny.edit_json(folder / "adapter_config.json", **config)
    path = folder / "adapter_model.safetensors"
    if tensors is None:
        path.write_bytes(path.read_bytes()[:-9])
    else:
        changed = load_file(good / path.name) | tensors
        save_file({name: each for name, each in changed.items() if each is not None}, path)
    with pytest.raises(RequestError, match=f"the adapter odd cannot be used: .*{cause}"):
        engine.load(folder)
    assert logprob_error(expected, PROMPTS[1], *engine.logits([(PROMPTS[1], slot)])) < 0.002


def test_an_adapter_that_runs_out_of_memory_leaves_nothing_behind(llama, monkeypatch):
    folder, adapters = llama
    engine, (wide, *_, narrow) = Engine(folder), adapters
    with monkeypatch.context() as patch:
        patch.setattr("minivllm.kernels.cpu.simd.memory.reserve", _no_memory)
        with pytest.raises(RequestError, match=f"no memory left for the adapter {wide.name}"):
            engine.load(wide)
    [logits] = engine.logits([(PROMPTS[0], engine.load(narrow))])
    assert logprob_error(adapters[narrow], PROMPTS[0], logits) < 0.002


def _no_memory(size):
    raise MemoryError
