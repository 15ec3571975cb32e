import pytest

from kubewire.client.proxies import Proxy, proxy_from_environment
from kubewire.errors import ConfigError


@pytest.mark.parametrize(
    ("host", "no_proxy", "direct"),
    [
        ("api.example.com", "", False),
        ("api.example.com", "*", True),
        ("api.example.com", "other.com, EXAMPLE.com", True),
        ("example.com", "example.com", True),
        ("example.com", ".example.com", False),
        ("api.example.com", "*.example.com", True),
        ("badexample.com", "example.com", False),
        ("api.example.com", "example.com:6443", True),
        ("api.example.com", "example.com:443", False),
        ("192.0.2.7", "192.0.2.0/24", True),
        ("192.0.3.7", "192.0.2.0/24,3.7", False),
        ("192.0.2.7", "192.0.2.7:6443", True),
        ("2001:db8::1", "192.0.2.0/24,[2001:db8::1]:6443", True),
        ("2001:db8::1", "2001:db8::/32", True),
        ("localhost", "", True),
        ("127.0.0.2", "", True),
        ("::1", "", True),
    ],
)
def test_no_proxy(host, no_proxy, direct):
    found = proxy_from_environment(host, 6443, {"HTTPS_PROXY": "proxy:3128", "NO_PROXY": no_proxy})
    assert found == (None if direct else Proxy("http", "proxy", 3128))


def test_upper_case_wins_and_http_proxy_is_not_for_tls():
    assert proxy_from_environment("a", 443, {"HTTPS_PROXY": "upper", "https_proxy": "lower"}).host == "upper"
    assert proxy_from_environment("a", 443, {"HTTP_PROXY": "plain"}) is None


@pytest.mark.parametrize("url", ["ftp://user:hunter2@proxy", "http://user:hunter2@", "http://user:12/hunter2@proxy"])
def test_a_wrong_proxy_url_is_refused_without_showing_its_password(url):
    with pytest.raises(ConfigError, match="HTTPS_PROXY: not an http") as refusal:
        proxy_from_environment("a", 443, {"HTTPS_PROXY": url})
    assert "hunter2" not in str(refusal.value)


def test_a_proxy_is_shown_without_its_password():
    proxy = Proxy.parse("https://user:hunter%402@[::1]")
    assert (proxy.password, str(proxy)) == ("hunter@2", "https://[::1]:443")
    assert "hunter" not in repr(proxy)
