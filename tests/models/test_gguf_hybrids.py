"""Hybrids from GGUF, in each layout that llama.cpp's converter has had, against transformers."""

import numpy as np
import pytest

from minivllm import LLM, ModelError
from tests.support import tiny
from tests.support.engine import worst_error
from tests.support.gguf_hybrids import convert, join_projections, split_qkvz

ONE_GROUP = {"kind": "granitemoehybrid", "mamba_n_groups": 1}
LAYOUTS = {
    "qwen35": ({"kind": "qwen3_5_text"}, None),
    "qwen35 with joined projections": ({"kind": "qwen3_5_text"}, join_projections),
    "qwen35moe": ({"kind": "qwen3_5_moe_text"}, None),
    "qwen3next": ({"kind": "qwen3_next"}, split_qkvz),
    "qwen3next with whole projections": ({"kind": "qwen3_next"}, None),
    "lfm2": ({"kind": "lfm2"}, None),
    "granitehybrid": ({"kind": "granitemoehybrid"}, None),
    "granitehybrid without experts": (ONE_GROUP | dict.fromkeys(tiny.EXPERTS, 0), None),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_matches_transformers(layout, path):
    config, change = LAYOUTS[layout]
    reference = convert(tiny.build(path.parent, **config), path, change)
    assert worst_error(path, reference, precision="fp32") < 0.002


def test_a_block_that_predicts_further_tokens_is_left_out(path):
    def add_block(tensors, config):
        tensors["blk.3.nextn.enorm.weight"] = np.ones(config.hidden_size, np.float32)

    keys = {"block_count": 4, "nextn_predict_layers": 1, "attention.head_count_kv": 2}
    reference = convert(tiny.build(path.parent, "qwen3_5_text"), path, add_block, keys)
    assert worst_error(path, reference, precision="fp32") < 0.002


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"ssm.group_count": 4}, "unusable sizes for its recurrent layers"),
        ({"ssm.conv_kernel": 33}, "a convolution over more than 32 tokens"),
        ({"ssm.state_size": 8}, r"ssm_conv1d.weight \[214, 4\], but its metadata implies"),
        ({"nextn_predict_layers": 3}, "an unusable nextn_predict_layers"),
    ],
)
def test_a_refusal_names_its_cause(keys, cause, path):
    convert(tiny.build(path.parent, "qwen3_5_text"), path, metadata=keys)
    with pytest.raises(ModelError, match=cause):
        LLM(path, backend="reference")
