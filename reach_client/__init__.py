"""The Python client of the Reach gateway.

The public names are those below, and the generated stubs in `reach_client.v1`.
"""

from reach_client._async_session import AsyncSession
from reach_client._errors import (
    ContractViolation,
    InvalidArguments,
    LimitExceeded,
    NotFound,
    OutcomeUnknown,
    PermissionDenied,
    ProviderRejected,
    ReachError,
    Unauthenticated,
    Unavailable,
)
from reach_client._heartbeat import Heartbeat
from reach_client._session import Session
from reach_client._types import Budget, Capability, Degradation, Notice, ReplayWarning, Result

__all__ = [
    "AsyncSession",
    "Budget",
    "Capability",
    "ContractViolation",
    "Degradation",
    "Heartbeat",
    "InvalidArguments",
    "LimitExceeded",
    "NotFound",
    "Notice",
    "OutcomeUnknown",
    "PermissionDenied",
    "ProviderRejected",
    "ReachError",
    "ReplayWarning",
    "Result",
    "Session",
    "Unauthenticated",
    "Unavailable",
]
