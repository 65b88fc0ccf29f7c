<?php
namespace Shop\Tests;

class CartTest extends \PHPUnit\Framework\TestCase
{
    public function testPasses() { $this->assertTrue(true); }
    public function testFails() { $this->assertTrue(false); }
    public function testRaises() { throw new \Exception("Looks like a class (A\\B)"); }
    public function testSkips() { $this->markTestSkipped("later"); }
    public function testIsIncomplete() { $this->markTestIncomplete("later"); }
    public function testAssertsNothing() {}

    /** @dataProvider rows */
    public function testRow($good) { $this->assertTrue($good); }
    public static function rows() { return ["a (b)" => [true], [false]]; }
}
