"""Embeddings and scores, against transformers' hidden states and heads."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.oracle import TINY, load, random_model, random_prompts, randomize
from tests.server.served_process import served
from tests.text.toy_model import BOS, VOCAB_SIZE, write_toy_model
from tokenloom import LLM, PoolingParams, SamplingParams
from tokenloom.core.errors import ConfigError, InvalidRequestError, ModelError

SMALL_STEPS = {"block_size": 4, "max_num_batched_tokens": 9}
QUERY, DOCUMENTS = "the weather", ["the weather is <|im_end|> fine", "a", "done and done"]
PAIR_TEMPLATE = (
    "<|im_start|>{% for m in messages if m.role == 'query' %}{{ m.content }}{% endfor %}?"
    "{% for m in messages if m.role == 'document' %}{{ m.content }}{% endfor %}<|im_end|>"
)


def write_modules(folder, **modules):
    """As sentence-transformers saves them. Each module's settings come under its class's name."""
    listed = [{"idx": 0, "path": "", "type": "sentence_transformers.models.Transformer"}]
    for at, (kind, settings) in enumerate(modules.items(), 1):
        listed.append({"idx": at, "path": f"{at}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        if settings is not None:
            (folder / f"{at}_{kind}").mkdir()
            (folder / f"{at}_{kind}" / "config.json").write_text(json.dumps(settings))
    (folder / "modules.json").write_text(json.dumps(listed))


def with_tokenizer(folder, model, template=None):
    write_toy_model(folder, template)
    (folder / "generation_config.json").unlink()
    model.save_pretrained(folder)
    return transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))


@torch.no_grad()
def states_of(backbone, token_ids):
    return backbone(torch.tensor([token_ids])).last_hidden_state[0]


def unit(vector):
    return vector / vector.norm()


def assert_close(got, expected):
    torch.testing.assert_close(torch.tensor(got), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_last_token_is_pooled_chunked_and_from_the_cache(tmp_path, ranks):
    backbone = random_model("qwen3", head_dim=8).model
    backbone.save_pretrained(tmp_path)  # as Qwen3Model, with no LM head and no prefix on its names
    prompts = random_prompts(23, 1, 40)
    with load(tmp_path, tensor_parallel_size=ranks, **SMALL_STEPS) as llm:
        results = llm.embed(prompts)
        results += llm.embed([*prompts[2], 7])
        with pytest.raises(InvalidRequestError, match="generates no text"):
            llm.generate(prompts)
    assert [result.num_cached_tokens for result in results] == [0, 0, 0, 40]
    for result in results:
        assert_close(result.outputs.embedding, unit(states_of(backbone, result.prompt_token_ids)[-1]))


def test_every_mode_and_a_dense_layer_follow_the_files_also_under_preemption(tmp_path):
    model = random_model("mistral", sliding_window=6)
    model.save_pretrained(tmp_path)
    modes = ["cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"]
    dense = randomize_linear(6 * TINY["hidden_size"], 20)
    pooling = {f"pooling_mode_{mode}": True for mode in modes}
    write_modules(tmp_path, Pooling=pooling, Dense={"activation_function": "torch.nn.modules.activation.Tanh"})
    save_file(dense.state_dict(prefix="linear."), tmp_path / "2_Dense" / "model.safetensors")
    prompts = random_prompts(23, 1, 40, 23)
    with load(tmp_path, num_gpu_blocks_override=6, **SMALL_STEPS) as llm:
        results = llm.embed(prompts + prompts[:1])
        assert len(llm.generate([[1, 2]], SamplingParams(max_tokens=3))[0].outputs[0].token_ids) == 3
    for result in results:
        states = states_of(model.model, result.prompt_token_ids)
        weights = torch.arange(1, len(states) + 1)[:, None]
        sums = states.mean(0), states.sum(0) / len(states) ** 0.5, (states * weights).sum(0) / weights.sum()
        assert_close(result.outputs.embedding, dense(torch.cat([states[0], states.amax(0), *sums, states[-1]])).tanh())


def randomize_linear(inputs, outputs):
    generator, linear = torch.Generator().manual_seed(0), torch.nn.Linear(inputs, outputs).requires_grad_(False)
    for tensor in linear.parameters():
        tensor.normal_(0, 0.02, generator=generator)
    return linear


def test_any_language_model_embeds_by_flag_and_scores_by_cosine(tmp_path):
    model = random_model("llama", vocab_size=VOCAB_SIZE)
    tokenizer = with_tokenizer(tmp_path, model)
    query, *documents = (states_of(model.model, tokenizer.encode(text)).mean(0) for text in (QUERY, *DOCUMENTS))
    with LLM(tmp_path, device="cpu") as llm, pytest.raises(InvalidRequestError, match="--runner pooling"):
        llm.embed(QUERY)
    with LLM(tmp_path, device="cpu", task="embed", pooler_config={"pooling_type": "MEAN"}) as llm:
        [short] = llm.embed(QUERY, pooling_params=PoolingParams(dimensions=5))
        assert_close(short.outputs.embedding, unit(query[:5]))
        scores = [result.outputs.score for result in llm.score(QUERY, DOCUMENTS)]
        assert_close(scores, torch.stack([unit(query) @ unit(document) for document in documents]))
        whole = tokenizer.encode(DOCUMENTS[2])
        for side, kept in (("right", whole[:3]), ("left", [BOS, *whole[-2:]])):
            params = PoolingParams(truncate_prompt_tokens=3, truncation_side=side)
            assert llm.embed(DOCUMENTS[2], pooling_params=params)[0].prompt_token_ids == kept
        with pytest.raises(InvalidRequestError, match="dimensions must be a whole number from 1 to 48"):
            llm.embed(QUERY, pooling_params=PoolingParams(dimensions=49))
        with pytest.raises(InvalidRequestError, match="got 2 and 3"):
            llm.score([QUERY] * 2, DOCUMENTS)


def classifier(labels):
    settings = TINY | {"vocab_size": VOCAB_SIZE, "head_dim": 8, "num_labels": labels}
    return randomize(transformers.Qwen3ForSequenceClassification(transformers.Qwen3Config(**settings)))


@pytest.mark.parametrize("kind", ["classifier", "classifier_from_token", "LogitScore"])
def test_a_reranker_gives_transformers_scores(tmp_path, kind):
    model = classifier(1) if kind == "classifier" else random_model("qwen3", vocab_size=VOCAB_SIZE, head_dim=8)
    tokenizer = with_tokenizer(tmp_path, model, PAIR_TEMPLATE if kind == "LogitScore" else None)
    (no, yes), settings = tokenizer.convert_tokens_to_ids(["n", "y"]), {}
    if kind == "LogitScore":
        write_modules(tmp_path, LogitScore={"true_token_id": yes, "false_token_id": no})
    elif kind == "classifier_from_token":
        settings = {"architectures": ["Qwen3ForSequenceClassification"], "classifier_from_token": ["n", "y"]}
        settings = {"hf_overrides": settings | {"is_original_qwen3_reranker": True}}
    with LLM(tmp_path, device="cpu", **SMALL_STEPS, **settings) as llm:
        results = llm.score(QUERY, DOCUMENTS)
        with pytest.raises(InvalidRequestError, match="reranker"):
            llm.embed(QUERY)
    for result, document in zip(results, DOCUMENTS, strict=True):
        if kind == "LogitScore":  # the template's control tokens count, and the document's stay text
            assert tokenizer.decode(result.prompt_token_ids) == f"<|im_start|>{QUERY}?{document}<|im_end|>"
            assert result.prompt_token_ids.count(result.prompt_token_ids[-1]) == 1
        else:
            assert result.prompt_token_ids == tokenizer.encode(QUERY + document)
        logits = model(torch.tensor([result.prompt_token_ids])).logits[0].detach()
        logit = logits[0] if kind == "classifier" else logits[-1, yes] - logits[-1, no]
        assert_close(result.outputs.score, logit.sigmoid())


def test_what_cannot_be_pooled_is_refused_by_its_cause(tmp_path):
    classifier(3).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="3 labels"):
        load(tmp_path)
    with pytest.raises(ConfigError, match="no LM head"):
        load(tmp_path, runner="generate")
    random_model("llama").save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="--pooler-config takes"):
        load(tmp_path, runner="pooling", pooler_config={"pooling_type": "ALL"})
    write_modules(tmp_path, Pooling={"pooling_mode": "mean"}, LayerNorm=None)
    with pytest.raises(ModelError, match="modules Transformer, Pooling, LayerNorm"):
        load(tmp_path)


def test_the_routes_through_the_openai_sdk(tmp_path):
    backbone = random_model("qwen3", vocab_size=VOCAB_SIZE, head_dim=8).model
    tokenizer = with_tokenizer(tmp_path, backbone)
    write_modules(tmp_path, Pooling={"pooling_mode": "lasttoken"}, Normalize=None)
    query, *documents = (unit(states_of(backbone, tokenizer.encode(text))[-1]) for text in (QUERY, *DOCUMENTS))
    scores = torch.stack(documents) @ query
    with served(
        tmp_path, tmp_path, "--device", "cpu", "--served-model-name", "toy", "--max-num-batched-tokens", "5"
    ) as clients:
        for form in ({}, {"encoding_format": "float"}):  # the SDK asks for base64 by itself
            answer = clients.openai.embeddings.create(model="toy", input=DOCUMENTS, **form)
            assert_close([entry.embedding for entry in answer.data], torch.stack(documents))
        assert answer.usage.prompt_tokens == sum(len(tokenizer.encode(text)) for text in DOCUMENTS)
        [short] = clients.openai.embeddings.create(model="toy", input=tokenizer.encode(QUERY), dimensions=7).data
        assert_close(short.embedding, unit(query[:7]))

        scored = clients.post("/score", text_1=QUERY, text_2=DOCUMENTS).json()["data"]
        assert_close([entry["score"] for entry in scored], scores)
        ranked = clients.post("/v1/rerank", query=QUERY, documents=DOCUMENTS, top_n=2).json()["results"]
        assert [entry["index"] for entry in ranked] == scores.argsort(descending=True)[:2].tolist()
        assert [entry["document"]["text"] for entry in ranked] == [DOCUMENTS[entry["index"]] for entry in ranked]
        for path, fields in [
            ("/v1/embeddings", {"input": []}),
            ("/v1/embeddings", {"input": ""}),
            ("/v1/embeddings", {"input": [[VOCAB_SIZE]]}),
            ("/v1/embeddings", {"input": "a" * 5000}),
            ("/v1/embeddings", {"input": "a", "embed_dtype": "fp8_e4m3"}),
            ("/v1/rerank", {"query": QUERY, "documents": []}),
            ("/score", {"text_1": QUERY}),
            ("/v1/chat/completions", {}),
        ]:
            assert clients.post(path, **fields).status_code == 400, fields
