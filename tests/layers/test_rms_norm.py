"""`FusedRMSNorm` uses only torch operators, so these tests run on any device."""

import pytest
import torch
from torch import nn
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm

from tests.kernels.cpu.test_elementwise import make_norm, make_random_tensor
from tests.model_factories import DEVICE
from usd.layers.rms_norm import create_fused_norm


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_fused_norm_matches_llama_and_falls_back_for_other_dtypes(dtype):
    module = make_norm(LlamaRMSNorm, 896, dtype).to(DEVICE)
    fused = create_fused_norm(module)
    inputs = make_random_tensor(9, 896, dtype=dtype, seed=7).to(DEVICE)
    assert isinstance(fused, LlamaRMSNorm) and fused.weight is module.weight
    torch.testing.assert_close(fused(inputs), module(inputs))
    assert torch.equal(fused(inputs.double()), module(inputs.double()))


@pytest.mark.parametrize("norm_class", [Olmo2RMSNorm, Gemma3RMSNorm, CohereLayerNorm, nn.LayerNorm])
def test_norm_with_another_formula_or_rounding_is_not_fused(norm_class):
    assert create_fused_norm(make_norm(norm_class, 896, torch.bfloat16).to(DEVICE)) is None
