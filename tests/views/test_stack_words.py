"""Which frames a reader is shown, and which of them a sentence names."""

import pytest
from gilscope.analysis import stacks
from gilscope.analysis.naming import lock_label
from gilscope.tracefile.kinds import Kind
from gilscope.tracefile.records import Frame, Site

LIB = "/usr/lib/python3.12"
SITE = "/venv/lib/python3.12/site-packages"
USER = Frame("handle", "/srv/shop/app.py", 9, True)
WORKER = Frame("_worker", f"{LIB}/concurrent/futures/thread.py", 92, True)


def native(name, file=None, line=None):
    return Frame(name, file, line, library="ext.so")


def shown(frames, limit):
    return [line for line in stacks.fold(frames, limit) if isinstance(line, Frame)]


@pytest.mark.parametrize(
    ("file", "where"),
    [
        (f"{SITE}/flask/app.py", "flask/app.py:3"),
        ("/usr/lib/python3/dist-packages/a/b/__init__.py", "a/b/__init__.py:3"),
        (f"{LIB}/asyncio/base_events.py", "asyncio/base_events.py:3"),
        (f"{LIB}/queue.py", "queue.py:3"),
        ("/srv/shop/app.py", "app.py:3"),
        ("<frozen importlib._bootstrap>", "<frozen importlib._bootstrap>:3"),
    ],
)
def test_a_librarys_file_is_shown_with_its_package(file, where):
    assert stacks.location(Frame("f", file, 3, True)) == where


def test_the_package_is_in_no_lock_name_and_no_id():
    frames = (Frame("wsgi_app", f"{SITE}/flask/app.py", 3, True),)
    assert lock_label(Kind.PY_LOCK, 1, None, [Site(1, frames)], 0).text == "app.py:3"
    assert stacks.signature(frames) == "app.py:wsgi_app"


def test_none_of_the_users_frames_is_folded():
    library = [Frame(f"layer{n}", f"{SITE}/flask/app.py", n, True) for n in range(60)]
    own = [Frame(f"step{n}", "/srv/shop/app.py", n, True) for n in range(20)]
    lines = shown([*library[:30], *own, *library[30:]], 5)
    assert [frame for frame in lines if frame in own] == own
    assert len(lines) <= 25


def test_a_recursion_is_folded_as_repeats():
    even, odd = (Frame(name, "/srv/walk.py", 1, True) for name in ("even", "odd"))
    lines = stacks.fold([*[even, odd] * 500, USER])
    assert [getattr(line, "function", None) or str(line) for line in lines] == [
        *("even", "odd", "996 frames that repeat in a recursion", "even", "odd", "handle")
    ]


@pytest.mark.parametrize(
    "trampoline",
    [
        native("pybind11::cpp_function::dispatcher(_object*, _object*, _object*)"),
        native("pybind11::detail::function_ref<int ()>::callback_fn<void>(long)"),
        native("bind::function::initialize<F>(F&&)::{lambda(call&)#3}::operator()(call&) const"),
        native("bind::function::initialize<F>(F&&)::{lambda(call&)#3}::_FUN(call&)"),
        native("bind::function::initialize<F>(F&&)::'lambda1'(call&)::operator()(call&) const"),
        native("run", f"{SITE}/bind/include/cast.h", 7),
        native("pyo3::impl_::trampoline::trampoline"),
        native("ext::Cache::__pymethod_get__", "src/lib.rs", 7),
        native("__pyx_pw_3ext_1fill", "ext.c", 700),
        native("ffi_call_unix64"),
    ],
    ids=lambda frame: frame.function[:30],
)
def test_no_sentence_names_a_trampoline(trampoline):
    assert stacks.to_change([trampoline, USER]) == "the native code in ext.so that handle (app.py:9) calls"
    assert stacks.place([trampoline, USER]) == "handle (app.py:9)"
    assert stacks.place([trampoline, WORKER]) == "native code in ext.so"
    assert stacks.user_frame([trampoline, WORKER]) is None
    real = native("Cache::fill()")
    assert stacks.callee([real, trampoline, USER]) is real
    assert stacks.place([real, trampoline, WORKER]) == "Cache::fill (ext.so)"
    assert stacks.culprit([trampoline, USER]) is trampoline  # ids rest on it


def test_the_users_own_function_is_named_whatever_it_is_called():
    assert stacks.to_change([native("dispatcher()", "/src/ext.cpp", 6), USER]) == "dispatcher"
    own = native("init(module&)::{lambda()#1}::operator()() const", "/src/ext.cpp", 6)
    assert stacks.to_change([own, USER]) == "the lambda at ext.cpp:6"


def test_an_installed_commands_script_is_not_the_users_code():
    view, script = (
        Frame("view", f"{SITE}/shop/web.py", 4, True),
        Frame("<module>", "/venv/bin/serve", 8, True),
    )
    assert stacks.to_change([view, script]) == "view (shop/web.py:4)"
