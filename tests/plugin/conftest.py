import pytest


@pytest.fixture(params=["==7.0.*", "==8.*", "==9.0.*", ""], ids=["7.0", "8", "9.0", "newest"])
def any_pytest(request, local):
    if request.param:
        local.use(f"pytest{request.param}")
    return local
