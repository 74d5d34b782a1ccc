"""How each family of models writes reasoning and tool calls: to prompt, constrain and parse them."""
