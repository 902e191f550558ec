"""The files of a small sample project, for tests of `locate` and the context bundle."""

SHOP_FILES = {
    "README.md": "# Shop\n\nInstall it with pip, then start the server.\n",
    "shop/__init__.py": "",
    "shop/cart.py": """from shop.prices import with_tax


class Cart:
    def add_item(self, item, quantity):
        if quantity < 1:
            raise ValueError("the amount has to be one or more")
        self.items.append((item, quantity))

    def total(self):
        return sum(with_tax(item.price) * quantity for item, quantity in self.items)
""",
    "shop/prices.py": "from .money import to_cents\n\n\ndef with_tax(price):\n"
    "    return to_cents(price * 1.2)\n",
    "shop/money.py": "def to_cents(value):\n    return int(value * 100)\n",
    "shop/mail.py": "def send_receipt(address, body):\n    smtp.deliver(address, body)\n",
    "shop/login.py": "def check_password(user, password):\n"
    "    return user.hash == hash(password)\n",
    "shop/site.css": ".checkout-button {\n  color: red;\n}\n",
    "tests/test_cart.py": "from shop.cart import Cart\n\n\ndef test_empty_total():\n"
    "    assert Cart().total() == 0\n",
    "tests/test_mail.py": "from shop.mail import send_receipt\n\n\ndef test_newsletter_bounces():\n"
    "    send_receipt('newsletter', 'bounces')\n",
}
