import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

# The enforcer rule accepts the source, and rejects it with a probe in it.
POM = """<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>example</groupId><artifactId>calc</artifactId><version>1</version>
  <properties>
    <maven.compiler.source>8</maven.compiler.source><maven.compiler.target>8</maven.compiler.target>
  </properties>
  <dependencies><dependency>
    <groupId>org.junit.jupiter</groupId><artifactId>junit-jupiter</artifactId>
    <version>5.10.2</version><scope>test</scope>
  </dependency></dependencies>
  <build><plugins><plugin>
    <artifactId>maven-enforcer-plugin</artifactId><version>3.5.0</version>
    <executions><execution><goals><goal>enforce</goal></goals><configuration><rules>
      <requireFilesSize>
        <maxsize>90</maxsize><files><file>src/main/java/calc/Calc.java</file></files>
      </requireFilesSize>
    </rules></configuration></execution></executions>
  </plugin><plugin>
    <artifactId>maven-surefire-plugin</artifactId><version>3.2.5</version>
  </plugin></plugins></build>
</project>
"""
MAIN, TEST = "src/main/java/calc/Calc.java", "src/test/java/calc/CalcTest.java"
SOURCE = "package calc;\nclass Calc { static int add(int a, int b) { return a - b; } }\n"
TESTS = """package calc;
import static org.junit.jupiter.api.Assertions.assertEquals;
import org.junit.jupiter.api.Test;
class CalcTest {
  @Test void zero() { assertEquals(1, Calc.add(1, 0)); }
}
"""


@pytest.fixture(scope="module")
def calc(create_warm_project):
    return create_warm_project({"pom.xml": POM, MAIN: SOURCE, TEST: TESTS}, "mvn")


async def test_fix_is_proven_although_a_plugin_rejects_probes(calc):
    tests = TESTS.replace(
        "  @Test", "  @Test void adds() { assertEquals(3, Calc.add(1, 2)); }\n@Test"
    )
    proof = await calc.prove_patch({MAIN: SOURCE.replace("a - b", "a + b"), TEST: tests})
    assert (proof.verdict, proof.fail_to_pass) == ("proven", ("calc.CalcTest::adds",))
    assert "expected: <3> but was: <-1>" in proof.details


async def test_compile_error_is_shown(calc):
    proof = await calc.prove_patch({MAIN: SOURCE.replace("a - b", "missing")})
    assert proof.verdict == "broken"
    assert "cannot find symbol" in proof.details
