"""A request that costs one round trip: the server calls the site, and the answer is the reply.

A FLARE task costs three, to fetch, check and submit. The call goes to the handler by which a
site runs any task, so the site's filters and audit log apply as ever. The server's would not.
"""

import uuid

from nvflare.apis.fl_constant import FilterKey, FLContextKey, ReservedTopic, ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import ReservedHeaderKey, Shareable
from nvflare.apis.utils.task_utils import get_filters

# Nothing retries a call or shows that it has arrived, so one that takes longer is sent again as a task.
PATIENCE_SECONDS = 10.0

_UNDELIVERED = {
    ReturnCode.COMMUNICATION_ERROR,
    ReturnCode.ERROR,
    ReturnCode.TIMEOUT,
    ReturnCode.TOPIC_UNKNOWN,
    ReturnCode.SERVICE_UNAVAILABLE,
}


def server_has_filters(task_name: str, fl_ctx: FLContext) -> bool:
    """They run only on tasks."""
    config = fl_ctx.get_prop(FLContextKey.RUNNER).config
    return bool(
        get_filters("task_data_filters", fl_ctx, config.task_data_filters, task_name, FilterKey.OUT)
        or get_filters("task_result_filters", fl_ctx, config.task_result_filters, task_name, FilterKey.IN)
    )


def call(site: str, task_name: str, request: Shareable, fl_ctx: FLContext) -> Shareable | None:
    """None if no answer came."""
    request.set_header(ReservedHeaderKey.TASK_NAME, task_name)
    request.set_header(ReservedHeaderKey.TASK_ID, str(uuid.uuid4()))
    replies = fl_ctx.get_engine().send_aux_request(
        [site], ReservedTopic.DO_TASK, request, PATIENCE_SECONDS, fl_ctx, optional=True
    )
    reply = (replies or {}).get(site)
    return None if reply is None or reply.get_return_code() in _UNDELIVERED else reply
