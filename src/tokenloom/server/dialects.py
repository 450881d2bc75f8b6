"""The routes that generate, for the server and for batch files."""

from tokenloom.server.chat_completions import ChatCompletions
from tokenloom.server.completions import Completions
from tokenloom.server.exchange import Exchange
from tokenloom.server.messages import Messages
from tokenloom.server.responses import Responses

DIALECTS: dict[str, type[Exchange]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}
