import pytest
from hypothesis import given
from hypothesis import strategies as st

from embedfit import EmbedfitError
from embedfit.vector_stores.address import Address

TEMPLATES = [
    "{scheme}://me:SECRET@127.0.0.1/shop",
    "{scheme}://me:a{separator}SECRET@127.0.0.1/shop",
    "{scheme}://127.0.0.1/shop{separator}{name}=SECRET",
    "{scheme}://127.0.0.1/shop?table=help{separator}{name}=SECRET",
    "{scheme}://127.0.0.1/shop?sslmode=require{separator}{name}=SECRET",
    "{scheme}://127.0.0.1/shop?password=a{separator}SECRET=b",
]


def describe_url(url, *, strict):
    try:
        address = Address.parse(url, "help", strict=strict)
    except EmbedfitError as error:
        return str(error)
    return f"{address} {address!r} {address.server_url}"


@pytest.mark.parametrize("template", TEMPLATES)
@given(
    scheme=st.sampled_from(["postgresql", "https"]),
    name=st.sampled_from(["pwd", "PASSWORD", "pass", "api-key", "access_token", "scram_client_key", "x"]),
    separator=st.sampled_from("?&;/#@"),
    strict=st.booleans(),
)
def test_secret_appears_in_no_url_or_error(template, scheme, name, separator, strict):
    assert "SECRET" not in describe_url(template.format(scheme=scheme, name=name, separator=separator), strict=strict)


def test_qdrant_user_name_is_treated_as_api_key():
    address = Address.parse("https://SECRET@127.0.0.1", "help")
    assert str(address) == "https://127.0.0.1?collection=help"
    assert list(address.secrets.values()) == ["SECRET"]


def test_libpq_parameters_are_forwarded_and_timeout_is_not():
    address = Address.parse("postgresql://me@127.0.0.1/shop?sslmode=require&timeout=2.5&table=app.help")
    assert address.server_url == "postgresql://me@127.0.0.1/shop?sslmode=require"
    assert (address.name, address.timeout_seconds) == ("app.help", 2.5)
    assert Address.parse(str(address)) == address


@pytest.mark.parametrize("query", ["timeout=0", "timeout=nan", "timeout=soon", "exact=no", "table=a.b.c", "table=a;b"])
def test_invalid_parameter_is_rejected(query):
    with pytest.raises(EmbedfitError):
        Address.parse(f"http://127.0.0.1?{query}", "help")
