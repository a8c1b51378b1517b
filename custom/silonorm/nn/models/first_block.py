from silonorm.nn.models.zoo import ResNet8Top as ResNet8Top  # ALIAS
from silonorm.nn.roles import FirstBlock as FirstBlock  # ALIAS
from silonorm.nn.roles import find_first_block as find_first_block  # ALIAS
