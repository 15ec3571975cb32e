import base64
import json
from types import SimpleNamespace

import pytest

from yurthub.diskcache.encryption import Keyring
from yurthub.diskcache.store import CacheStore
from yurthub.diskcache.tokens import MOST_FOR_A_POD, TokenOwners
from yurthub.request.caller import Caller


@pytest.fixture
def cloud():
    return SimpleNamespace(time_last_heard=1000)


@pytest.fixture
def tokens(tmp_path, cloud):
    return TokenOwners(
        CacheStore(tmp_path, Keyring(None, tmp_path)), cloud, lambda: {"local"}, lambda uid: uid == "deleted"
    )


def issue(tokens, expires, pod=""):
    token = f"head.{base64.urlsafe_b64encode(json.dumps({'exp': expires, 'pod': pod}).encode()).decode()}.signature"
    tokens.issued(token, "account", pod)
    return Caller(False, [(b"authorization", f"Bearer {token}".encode())])


def test_a_token_expires_by_the_time_at_which_the_cloud_was_last_heard(tokens, cloud):
    caller = issue(tokens, 1001)  # long past, by this machine's clock
    assert tokens.owner(caller) == "account"
    cloud.time_last_heard = 1002
    assert tokens.owner(caller) is None


def test_only_the_newest_expired_token_of_a_local_pod_stays(tokens, cloud):
    callers = [issue(tokens, 1001, "local"), issue(tokens, 1002, "local"), issue(tokens, 1002, "elsewhere")]
    cloud.time_last_heard = 5000
    assert [tokens.owner(each) for each in callers] == [None, "account", None]


def test_the_token_of_a_pod_that_has_just_been_deleted_is_not_learnt_again(tokens):
    assert tokens.owner(issue(tokens, 2000, "deleted")) is None


def test_a_pod_that_asks_for_many_tokens_pushes_out_only_its_own(tokens):
    other = issue(tokens, 2000, "local")
    many = [issue(tokens, 2000 + number, "greedy") for number in range(MOST_FOR_A_POD + 2)]
    assert [bool(tokens.owner(each)) for each in (other, *many)] == [True, False, False] + [True] * MOST_FOR_A_POD
