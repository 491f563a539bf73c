from hypothesis import strategies as st

_scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=20)
json_values = st.recursive(
    _scalars | st.sampled_from(["10.0.0.1", "a;b", "fe80::1%eth0", "192.0.2.1:80", "{secret:x}"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=8), inner, max_size=3),
    max_leaves=6,
)


@st.composite
def mutations_of(draw, text):
    """A valid text with a few pieces cut out or put in, which gets deeper into a parser than noise does."""
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(text)))
        piece = draw(st.text(max_size=3) | st.sampled_from(["\n", "[", "]", "=", '"', "$", "{", " ", ":", "%", ","]))
        text = text[:at] + piece + text[at + draw(st.integers(0, 6)) :]
    return text
