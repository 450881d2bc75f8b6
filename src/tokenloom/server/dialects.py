"""The routes that run the model, for the server and for batch files."""

from tokenloom.server.chat_completions import ChatCompletions
from tokenloom.server.completions import Completions
from tokenloom.server.exchange import Exchange
from tokenloom.server.messages import Messages
from tokenloom.server.pooling import Embeddings, Rerank, Scores
from tokenloom.server.responses import Responses
from tokenloom.server.token_generation import TokenGeneration

DIALECTS: dict[str, type[Exchange]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
    "/inference/v1/generate": TokenGeneration,
    "/v1/embeddings": Embeddings,
    **dict.fromkeys(("/score", "/v1/score"), Scores),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), Rerank),
}
