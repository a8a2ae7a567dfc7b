"""Converting, calibrating, quantizing, evaluating and running whole language models."""

from nq.models.calibration.imatrix_collection import collect_imatrix
from nq.models.conversion.model_loader import open_model
from nq.models.inference.decoder import Decoder
from nq.models.inference.evaluation import Score, evaluate
from nq.models.inference.generation import generate, generate_tokens
from nq.models.inference.kv_cache import Cache
from nq.models.inference.text_chunks import read_text
from nq.models.inspection import inspect_file
from nq.models.model_quantization import quantize_model
from nq.models.planning.quantization_plan import Plan
from nq.models.planning.type_selection import plan_model
from nq.models.planning.weight_scales import read_weight_scales
from nq.models.tokenization.tokenizer import Tokenizer

__all__ = [
    "Cache",
    "Decoder",
    "Plan",
    "Score",
    "Tokenizer",
    "collect_imatrix",
    "evaluate",
    "generate",
    "generate_tokens",
    "inspect_file",
    "open_model",
    "plan_model",
    "quantize_model",
    "read_text",
    "read_weight_scales",
]
