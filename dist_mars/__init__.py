"""The MARS optimizer: fused, sharded, and stepped inside DDP's comm hook.

    opt = ShardedMars.for_model(ddp, lr=0.016)
    opt.register_ddp(ddp, compress=True)

In one process, or under FSDP2, use Mars. help(Mars) explains every option.
"""

from dist_mars import integrations as integrations
from dist_mars.compat import private
from dist_mars.functional import _FunctionalMars
from dist_mars.groups import param_groups
from dist_mars.optimizer import Mars
from dist_mars.sharding.optimizer import ShardedMars

__version__ = "0.3.0"
__all__ = ["Mars", "ShardedMars", "_FunctionalMars", "param_groups"]

private.register_functional(Mars, _FunctionalMars)
