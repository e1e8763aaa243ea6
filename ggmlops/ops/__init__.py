"""The ops, a file per family: descriptor, builders, NumPy reference and samples side by side."""

from .arithmetic import *
from .attention import *
from .convolution import *
from .copies import *
from .gated import *
from .generators import *
from .gradients import *
from .indexing import *
from .normalisation import *
from .optimisers import *
from .padding import *
from .parts import *
from .patches import *
from .products import *
from .rearranging import *
from .recurrent import *
from .resizing import *
from .rotary import *
from .scans import *
from .sorting import *
from .streams import *
from .sums import *
from .tiling import *
from .unary import *
from .views import *
from .windows import *
